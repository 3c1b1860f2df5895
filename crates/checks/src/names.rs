//! Asks the system's name service, and tells a name that does not exist from a service that failed.

use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::ffi::{CStr, CString};
use std::net::{IpAddr, SocketAddr};

/// These services know nothing but what /etc/hosts and DNS know. systemd's add only this machine.
const COVERED_SERVICES: [&str; 5] = ["files", "dns", "myhostname", "mymachines", "resolve"];
const DNS_SERVICES: [&str; 2] = ["dns", "resolve"];
const NAME_BUFFER_SIZE: usize = 256;

/// What the name service says about a name.
pub enum Lookup {
    Found(IpAddr),
    NoSuchName,
    Failed,
}

/// These two need no module, which a static program could not load.
fn ask_only_files_and_dns() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    // SAFETY: both are C strings.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

/// A name that only another service may know is `Failed`. `switch` is the text of /etc/nsswitch.conf.
pub fn look_up(name: &str, switch: &str) -> Lookup {
    let services = host_services(switch);
    if services
        .iter()
        .any(|service| DNS_SERVICES.contains(service))
    {
        let answer = ask_dns(name);
        if !matches!(answer, Lookup::NoSuchName) {
            return answer;
        }
    }
    if services
        .iter()
        .all(|service| COVERED_SERVICES.contains(service))
    {
        Lookup::NoSuchName
    } else {
        Lookup::Failed
    }
}

/// The services on the `hosts:` line of /etc/nsswitch.conf.
fn host_services(switch: &str) -> Vec<&str> {
    let line = switch
        .lines()
        .find_map(|line| line.trim_start().strip_prefix("hosts:"))
        .unwrap_or("dns");
    let without_comment = line.split('#').next().unwrap_or_default();
    // Every second piece is an action in brackets, such as `[NOTFOUND=return]`.
    let outside_brackets = without_comment.split(['[', ']']).step_by(2);
    outside_brackets.flat_map(str::split_whitespace).collect()
}

fn ask_dns(name: &str) -> Lookup {
    let Ok(name) = CString::new(name) else {
        return Lookup::Failed;
    };
    ask_only_files_and_dns();
    let mut found = std::ptr::null_mut();
    // SAFETY: the name is a C string, the service and the hints may be null, and `found` is valid.
    let status = unsafe {
        libc::getaddrinfo(
            name.as_ptr(),
            std::ptr::null(),
            std::ptr::null(),
            &mut found,
        )
    };
    match status {
        0 => {}
        libc::EAI_NONAME => return Lookup::NoSuchName,
        _ => return Lookup::Failed,
    }
    // SAFETY: after a success, `found` points to an entry whose address has that length.
    let address = unsafe { SockaddrStorage::from_raw((*found).ai_addr, Some((*found).ai_addrlen)) };
    // SAFETY: it came from getaddrinfo, and is not used again.
    unsafe { libc::freeaddrinfo(found) };
    let Some(address) = address else {
        return Lookup::Failed;
    };
    if let Some(v4) = address.as_sockaddr_in() {
        return Lookup::Found(v4.ip().into());
    }
    if let Some(v6) = address.as_sockaddr_in6() {
        return Lookup::Found(v6.ip().into());
    }
    Lookup::Failed
}

/// The name that /etc/hosts or DNS has for an address.
pub fn name_of(address: IpAddr) -> Option<String> {
    let address = SockaddrStorage::from(SocketAddr::new(address, 0));
    let mut name = [0u8; NAME_BUFFER_SIZE];
    // SAFETY: the command has one thread.
    unsafe { std::env::set_var("RES_OPTIONS", "timeout:1 attempts:1") };
    ask_only_files_and_dns();
    let no_service = std::ptr::null_mut();
    // SAFETY: the address and the buffer have the lengths that are given.
    let status = unsafe {
        libc::getnameinfo(
            address.as_ptr(),
            address.len(),
            name.as_mut_ptr().cast(),
            NAME_BUFFER_SIZE as libc::socklen_t,
            no_service,
            0,
            libc::NI_NAMEREQD,
        )
    };
    if status != 0 {
        return None;
    }
    let name = CStr::from_bytes_until_nul(&name).ok()?;
    Some(name.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_missing_only_if_no_other_service_may_know_it() {
        let is_missing = |switch| matches!(look_up("n9", switch), Lookup::NoSuchName);
        assert!(is_missing(
            "passwd: sss\nhosts:  files [NOTFOUND=return] myhostname # slurm"
        ));
        assert!(!is_missing("hosts: files slurm"));
    }
}
