//! Asks the system's name service, and tells a name that does not exist from a service that failed.

use std::net::IpAddr;

pub enum Lookup {
    Found(IpAddr),
    NoSuchName,
    Failed,
}

/// A static program cannot load the name service's modules, so only the plugin asks.
#[cfg(not(feature = "plugin"))]
pub fn look_up(_: &str) -> Lookup {
    Lookup::Failed
}

#[cfg(feature = "plugin")]
pub fn look_up(name: &str) -> Lookup {
    use nix::sys::socket::{SockaddrLike, SockaddrStorage};
    let (Ok(name), mut found) = (std::ffi::CString::new(name), std::ptr::null_mut()) else {
        return Lookup::Failed;
    };
    // SAFETY: the name is a C string, the service and the hints may be null, and `found` is valid.
    match unsafe { libc::getaddrinfo(name.as_ptr(), std::ptr::null(), std::ptr::null(), &mut found) } {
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

/// From /etc/hosts or DNS, which a static program can ask without loading a module.
#[cfg(feature = "cli")]
pub fn name_of(address: IpAddr) -> Option<String> {
    use nix::sys::socket::{SockaddrLike, SockaddrStorage};
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    let (address, mut name) = (SockaddrStorage::from(std::net::SocketAddr::new(address, 0)), [0u8; 256]);
    // SAFETY: the command has one thread.
    unsafe { std::env::set_var("RES_OPTIONS", "timeout:1 attempts:1") };
    // SAFETY: both are C strings.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    let (buffer, no_service) = (name.as_mut_ptr().cast(), std::ptr::null_mut());
    // SAFETY: the address and the buffer have the lengths that are given.
    let status = unsafe {
        libc::getnameinfo(address.as_ptr(), address.len(), buffer, 256, no_service, 0, libc::NI_NAMEREQD)
    };
    let name = std::ffi::CStr::from_bytes_until_nul(&name).ok().filter(|_| status == 0)?;
    Some(name.to_string_lossy().into_owned())
}
