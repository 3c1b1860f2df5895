//! Asks the system's name service, and tells a name that does not exist from a service that failed.

use std::net::IpAddr;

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
    let line = switch
        .lines()
        .find_map(|line| line.trim_start().strip_prefix("hosts:"))
        .unwrap_or("dns");
    // systemd's know only this machine, and what DNS knows.
    let is_covered =
        |word: &str| ["files", "dns", "myhostname", "mymachines", "resolve"].contains(&word);
    let words = line
        .split('#')
        .next()
        .unwrap_or_default()
        .split(['[', ']'])
        .step_by(2);
    let services: Vec<_> = words.flat_map(str::split_whitespace).collect();
    let asks_dns = services
        .iter()
        .any(|service| ["dns", "resolve"].contains(service));
    match if asks_dns {
        ask_dns(name)
    } else {
        Lookup::NoSuchName
    } {
        Lookup::NoSuchName if !services.into_iter().all(is_covered) => Lookup::Failed,
        answer => answer,
    }
}

fn ask_dns(name: &str) -> Lookup {
    use nix::sys::socket::{SockaddrLike, SockaddrStorage};
    let (Ok(name), mut found) = (std::ffi::CString::new(name), std::ptr::null_mut()) else {
        return Lookup::Failed;
    };
    ask_only_files_and_dns();
    // SAFETY: the name is a C string, the service and the hints may be null, and `found` is valid.
    match unsafe {
        libc::getaddrinfo(
            name.as_ptr(),
            std::ptr::null(),
            std::ptr::null(),
            &mut found,
        )
    } {
        0 => {}
        libc::EAI_NONAME => return Lookup::NoSuchName,
        _ => return Lookup::Failed,
    }
    // SAFETY: after a success, `found` points to an entry whose address has that length.
    let address = unsafe { SockaddrStorage::from_raw((*found).ai_addr, Some((*found).ai_addrlen)) };
    // SAFETY: it came from getaddrinfo, and is not used again.
    unsafe { libc::freeaddrinfo(found) };
    let v4 = address.and_then(|address| Some(address.as_sockaddr_in()?.ip().into()));
    v4.or(address.and_then(|address| Some(address.as_sockaddr_in6()?.ip().into())))
        .map_or(Lookup::Failed, Lookup::Found)
}

/// From /etc/hosts or DNS.
pub fn name_of(address: IpAddr) -> Option<String> {
    use nix::sys::socket::{SockaddrLike, SockaddrStorage};
    let (address, mut name) = (
        SockaddrStorage::from(std::net::SocketAddr::new(address, 0)),
        [0u8; 256],
    );
    // SAFETY: the command has one thread.
    unsafe { std::env::set_var("RES_OPTIONS", "timeout:1 attempts:1") };
    ask_only_files_and_dns();
    let (buffer, no_service) = (name.as_mut_ptr().cast(), std::ptr::null_mut());
    // SAFETY: the address and the buffer have the lengths that are given.
    let status = unsafe {
        libc::getnameinfo(
            address.as_ptr(),
            address.len(),
            buffer,
            256,
            no_service,
            0,
            libc::NI_NAMEREQD,
        )
    };
    let name = std::ffi::CStr::from_bytes_until_nul(&name)
        .ok()
        .filter(|_| status == 0)?;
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
