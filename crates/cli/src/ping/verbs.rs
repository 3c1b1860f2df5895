//! As much of libibverbs as one RDMA write needs, loaded at run time. The layouts are those of its stable ABI 1.1.
//!
//! Nothing is ever freed: it runs in a process of its own, whose exit does that.

use libloading::Library;
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ptr::null_mut;

const BUFFER: usize = 4096;
const LOCAL_AND_REMOTE_WRITE: u32 = 0b11;
const RELIABLE_CONNECTION: c_int = 2;
const ETHERNET: u8 = 2;
/// 134 ms for each of eight tries, so a dead path fails after a second.
const TIMEOUT: u8 = 15;
const RETRIES: u8 = 7;

/// The states of a queue pair, each with the mask of the attributes that it takes.
const INIT: (c_int, c_int) = (1, 1 | 1 << 3 | 1 << 4 | 1 << 5);
const READY_TO_RECEIVE: (c_int, c_int) = (
    2,
    1 | 1 << 7 | 1 << 8 | 1 << 12 | 1 << 15 | 1 << 17 | 1 << 20,
);
const READY_TO_SEND: (c_int, c_int) = (3, 1 | 1 << 9 | 1 << 10 | 1 << 11 | 1 << 13 | 1 << 16);

type Handle = *mut c_void;

/// Posting and polling are inline functions, which call the provider through this table.
#[repr(C)]
struct Context {
    device: Handle,
    before: [Handle; 11],
    poll_cq: unsafe extern "C" fn(Handle, c_int, *mut Completion) -> c_int,
    between: [Handle; 13],
    post_send: unsafe extern "C" fn(*mut Qp, *mut WorkRequest, *mut *mut WorkRequest) -> c_int,
}

#[repr(C)]
#[derive(Default)]
struct PortAttributes {
    state_and_max_mtu: [c_int; 2],
    active_mtu: c_int,
    before: [u16; 11],
    lid: u16,
    between: [u8; 10],
    link_layer: u8,
    rest: [u32; 24],
}

#[repr(C)]
struct Mr {
    before: [usize; 4],
    handle: u32,
    lkey: u32,
    rkey: u32,
}

#[repr(C)]
struct Qp {
    before: [Handle; 6],
    handle: u32,
    number: u32,
}

#[repr(C)]
struct QpInit {
    context: Handle,
    send_cq: Handle,
    receive_cq: Handle,
    srq: Handle,
    capacities: [u32; 5],
    kind: c_int,
    signals_all: c_int,
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
struct Path {
    gid: [u8; 16],
    flow_label: u32,
    own_gid_index: u8,
    hop_limit: u8,
    traffic_class_and_padding: [u8; 2],
    lid: u16,
    level_bits_and_rate: [u8; 3],
    is_global: u8,
    port: u8,
}

#[repr(C)]
#[derive(Default)]
struct QpAttributes {
    state: c_int,
    current_state: c_int,
    mtu: c_int,
    migration_key_and_sequence_numbers: [u32; 4],
    peer_number: u32,
    access: u32,
    capacities: [u32; 5],
    path: Path,
    other_path: Path,
    key_index: u16,
    other_key_and_draining: [u8; 4],
    reads_out: u8,
    reads_in: u8,
    not_ready_timer: u8,
    port: u8,
    timeout: u8,
    retries: u8,
    rest: [u8; 12],
}

#[repr(C)]
struct Piece {
    address: u64,
    length: u32,
    lkey: u32,
}

#[repr(C)]
struct WorkRequest {
    id: u64,
    next: Handle,
    pieces: *mut Piece,
    count: c_int,
    /// All zeros: a plain RDMA write.
    opcode_flags_and_immediate: [u32; 3],
    remote_address: u64,
    rkey: u32,
    rest: [u32; 19],
}

#[repr(C)]
#[derive(Default)]
struct Completion {
    id: u64,
    status: c_int,
    rest: [u32; 9],
}

const _: () = assert!(
    size_of::<QpAttributes>() == 144 && size_of::<WorkRequest>() == 128 && size_of::<Path>() == 32
);

/// All that the other end must know of a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Address {
    gid: [u8; 16],
    lid: u16,
    number: u32,
    /// 1 is 256 bytes, and 5 is 4096.
    mtu: c_int,
    buffer: u64,
    rkey: u32,
}

impl Address {
    fn shared_mtu(&self, other: &Self) -> c_int {
        self.mtu.min(other.mtu).clamp(1, 5)
    }

    pub fn largest_packet_to(&self, other: &Self) -> u32 {
        128 << self.shared_mtu(other)
    }
}

pub struct Verbs(&'static Library);

fn checked<T>(pointer: *mut T, call: &str) -> io::Result<*mut T> {
    if pointer.is_null() {
        Err(io::Error::other(format!(
            "{call}: {}",
            nix::Error::last().desc()
        )))
    } else {
        Ok(pointer)
    }
}

fn succeeded(result: c_int, call: &str) -> io::Result<()> {
    let error = if result < 0 {
        nix::Error::last()
    } else {
        nix::Error::from_raw(result)
    };
    let is_unreachable = matches!(
        error,
        nix::Error::ETIMEDOUT | nix::Error::ENETUNREACH | nix::Error::EHOSTUNREACH
    );
    let kind = if is_unreachable {
        io::ErrorKind::HostUnreachable
    } else {
        io::ErrorKind::Other
    };
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::new(kind, format!("{call}: {}", error.desc())))
    }
}

/// Calls a function of the library by name. The caller vouches for its signature.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*) -> $result:ty) => {
        $library.get::<unsafe extern "C" fn($($kind),*) -> $result>(stringify!($name).as_bytes()).map_err(io::Error::other)?($($argument),*)
    };
}

impl Verbs {
    pub fn load() -> io::Result<Self> {
        // SAFETY: it is the system's libibverbs, whose initialisers ask nothing of us.
        let library = unsafe { Library::new("libibverbs.so.1") }.map_err(io::Error::other)?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// Two queue pairs on one port, one for each neighbour.
    pub fn open(
        &self,
        device: &str,
        port: u8,
        gid_index: u8,
        key_index: u16,
    ) -> io::Result<[QueuePair; 2]> {
        let (library, context) = (self.0, self.open_device(device)?);
        let (mut attributes, mut gid, buffer) = (
            PortAttributes::default(),
            [0u64; 2],
            vec![0u8; BUFFER].leak().as_mut_ptr(),
        );
        // SAFETY: these are the functions' signatures, and each pointer is checked or is to memory that is large enough.
        let (domain, region) = unsafe {
            let result = call!(library, ibv_query_port(context => *mut Context, port => u8, &mut attributes => *mut PortAttributes) -> c_int);
            succeeded(result, "ibv_query_port")?;
            let result = call!(library, ibv_query_gid(context => *mut Context, port => u8, gid_index.into() => c_int, &mut gid => *mut [u64; 2]) -> c_int);
            succeeded(result, "ibv_query_gid")?;
            let domain = checked(
                call!(library, ibv_alloc_pd(context => *mut Context) -> Handle),
                "ibv_alloc_pd",
            )?;
            let region = call!(library, ibv_reg_mr(domain => Handle, buffer => *mut u8, BUFFER => usize, LOCAL_AND_REMOTE_WRITE => u32) -> *mut Mr);
            (domain, &*checked(region, "ibv_reg_mr")?)
        };
        let gid = gid
            .map(u64::to_ne_bytes)
            .concat()
            .try_into()
            .unwrap_or_default();
        let address = Address {
            gid,
            lid: attributes.lid,
            number: 0,
            mtu: attributes.active_mtu,
            buffer: buffer as u64,
            rkey: region.rkey,
        };
        let path = Path {
            own_gid_index: gid_index,
            hop_limit: 64,
            is_global: (attributes.link_layer == ETHERNET).into(),
            port,
            ..Path::default()
        };
        let create = || {
            // SAFETY: as above.
            let (cq, qp, number) = unsafe {
                let cq = call!(library, ibv_create_cq(context => *mut Context, 4 => c_int, null_mut() => Handle, null_mut() => Handle, 0 => c_int) -> Handle);
                let cq = checked(cq, "ibv_create_cq")?;
                let mut init = QpInit {
                    context: null_mut(),
                    send_cq: cq,
                    receive_cq: cq,
                    srq: null_mut(),
                    capacities: [2, 1, 1, 1, 0],
                    kind: RELIABLE_CONNECTION,
                    signals_all: 1,
                };
                let qp = checked(
                    call!(library, ibv_create_qp(domain => Handle, &mut init => *mut QpInit) -> *mut Qp),
                    "ibv_create_qp",
                )?;
                (cq, qp, (*qp).number)
            };
            io::Result::Ok(QueuePair {
                library,
                context,
                cq,
                qp,
                key_index,
                lkey: region.lkey,
                path,
                address: Address { number, ..address },
            })
        };
        Ok([create()?, create()?])
    }

    fn open_device(&self, name: &str) -> io::Result<*mut Context> {
        // SAFETY: these are the functions' signatures. The list ends with a null pointer, and each name is a C string.
        unsafe {
            let mut next = checked(
                call!(self.0, ibv_get_device_list(null_mut() => *mut c_int) -> *mut Handle),
                "ibv_get_device_list",
            )?;
            while !(*next).is_null() {
                if CStr::from_ptr(
                    call!(self.0, ibv_get_device_name(*next => Handle) -> *const c_char),
                )
                .to_bytes()
                    == name.as_bytes()
                {
                    return checked(
                        call!(self.0, ibv_open_device(*next => Handle) -> *mut Context),
                        "ibv_open_device",
                    );
                }
                next = next.add(1);
            }
        }
        Err(io::Error::other("libibverbs has no provider for it"))
    }
}

pub struct QueuePair {
    library: &'static Library,
    context: *mut Context,
    cq: Handle,
    qp: *mut Qp,
    key_index: u16,
    lkey: u32,
    path: Path,
    pub address: Address,
}

impl QueuePair {
    pub fn connect(&self, peer: &Address) -> io::Result<()> {
        for (state, mask) in [INIT, READY_TO_RECEIVE, READY_TO_SEND] {
            let mut attributes = QpAttributes {
                state,
                mtu: self.address.shared_mtu(peer),
                peer_number: peer.number,
                access: LOCAL_AND_REMOTE_WRITE,
                path: Path {
                    gid: peer.gid,
                    lid: peer.lid,
                    ..self.path
                },
                key_index: self.key_index,
                reads_out: 1,
                reads_in: 1,
                not_ready_timer: 12,
                port: self.path.port,
                timeout: TIMEOUT,
                retries: RETRIES,
                ..QpAttributes::default()
            };
            // SAFETY: this is the function's signature, and both pointers are valid.
            let result = unsafe {
                call!(self.library, ibv_modify_qp(self.qp => *mut Qp, &mut attributes => *mut QpAttributes, mask => c_int) -> c_int)
            };
            succeeded(result, "ibv_modify_qp")?;
        }
        Ok(())
    }

    pub fn write(&self, peer: &Address, length: u32) -> io::Result<()> {
        let mut piece = Piece {
            address: self.address.buffer,
            length: length.min(BUFFER as u32),
            lkey: self.lkey,
        };
        let mut request = WorkRequest {
            id: 0,
            next: null_mut(),
            pieces: &mut piece,
            count: 1,
            opcode_flags_and_immediate: [0; 3],
            remote_address: peer.buffer,
            rkey: peer.rkey,
            rest: [0; 19],
        };
        // SAFETY: the provider has filled the table in, and copies the request before it returns.
        succeeded(
            unsafe { ((*self.context).post_send)(self.qp, &mut request, &mut null_mut()) },
            "ibv_post_send",
        )
    }

    /// Whether the peer has acknowledged the last write. `None` while that is open.
    pub fn is_acknowledged(&self) -> Option<bool> {
        let mut completion = Completion::default();
        // SAFETY: the provider has filled the table in, and there is room for one completion.
        let count = unsafe { ((*self.context).poll_cq)(self.cq, 1, &mut completion) };
        (count != 0).then_some(count == 1 && completion.status == 0)
    }
}
