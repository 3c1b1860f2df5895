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
