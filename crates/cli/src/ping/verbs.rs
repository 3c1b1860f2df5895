//! As much of libibverbs as one RDMA write needs, loaded at run time.
//!
//! Nothing is ever freed: it runs in a process of its own, whose exit does that.

mod abi;

use abi::*;
use libloading::Library;
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::ptr::null_mut;

const BUFFER_SIZE: usize = 4096;
const LOCAL_AND_REMOTE_WRITE: u32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
/// This code means 134 ms for each of eight tries, so a dead path fails after a second.
const TIMEOUT: u8 = 15;
const RETRIES: u8 = 7;
/// This code means that a sender waits 0.64 ms for a receiver that is not ready.
const NOT_READY_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 64;
const COMPLETION_QUEUE_SIZE: c_int = 4;

/// A state that a queue pair enters, and the mask of the attributes that it takes then.
struct Transition {
    state: c_int,
    mask: c_int,
}

const TO_INIT: Transition = Transition {
    state: IBV_QPS_INIT,
    mask: IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
};
const TO_READY_TO_RECEIVE: Transition = Transition {
    state: IBV_QPS_RTR,
    mask: IBV_QP_STATE
        | IBV_QP_AV
        | IBV_QP_PATH_MTU
        | IBV_QP_RQ_PSN
        | IBV_QP_MIN_RNR_TIMER
        | IBV_QP_MAX_DEST_RD_ATOMIC
        | IBV_QP_DEST_QPN,
};
const TO_READY_TO_SEND: Transition = Transition {
    state: IBV_QPS_RTS,
    mask: IBV_QP_STATE
        | IBV_QP_TIMEOUT
        | IBV_QP_RETRY_CNT
        | IBV_QP_RNR_RETRY
        | IBV_QP_MAX_QP_RD_ATOMIC
        | IBV_QP_SQ_PSN,
};

/// All that the other end must know of a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Address {
    gid: [u8; 16],
    lid: u16,
    number: u32,
    /// This is a code from `IBV_MTU_256` to `IBV_MTU_4096`. Each step doubles the size.
    mtu: c_int,
    buffer: u64,
    rkey: u32,
}

impl Address {
    fn shared_mtu(&self, other: &Self) -> c_int {
        self.mtu.min(other.mtu).clamp(IBV_MTU_256, IBV_MTU_4096)
    }

    pub fn largest_packet_to(&self, other: &Self) -> u32 {
        256 << (self.shared_mtu(other) - IBV_MTU_256)
    }
}

/// The loaded libibverbs.
pub struct Verbs(&'static Library);

/// Turns the null pointer that `call` returns for a failure into an error.
fn checked<T>(pointer: *mut T, call: &str) -> io::Result<*mut T> {
    if pointer.is_null() {
        let why = nix::Error::last().desc();
        return Err(io::Error::other(format!("{call}: {why}")));
    }
    Ok(pointer)
}

/// Some calls return the error's number, and others return -1 and set errno.
fn succeeded(result: c_int, call: &str) -> io::Result<()> {
    if result == 0 {
        return Ok(());
    }
    let error = if result < 0 {
        nix::Error::last()
    } else {
        nix::Error::from_raw(result)
    };
    let kind = match error {
        nix::Error::ETIMEDOUT | nix::Error::ENETUNREACH | nix::Error::EHOSTUNREACH => {
            io::ErrorKind::HostUnreachable
        }
        _ => io::ErrorKind::Other,
    };
    Err(io::Error::new(kind, format!("{call}: {}", error.desc())))
}

/// Calls a function of the library by name. The caller vouches for its signature.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*) -> $result:ty) => {{
        let function = $library
            .get::<unsafe extern "C" fn($($kind),*) -> $result>(stringify!($name).as_bytes())
            .map_err(io::Error::other)?;
        function($($argument),*)
    }};
}

impl Verbs {
    pub fn load() -> io::Result<Self> {
        // SAFETY: it is the system's libibverbs, whose initialisers ask nothing of us.
        let library = unsafe { Library::new("libibverbs.so.1") }.map_err(io::Error::other)?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// Makes two queue pairs on one port, one for each neighbour.
    pub fn open(
        &self,
        device: &str,
        port: u8,
        gid_index: u8,
        key_index: u16,
    ) -> io::Result<[QueuePair; 2]> {
        let context = self.open_device(device)?;
        let attributes = self.query_port(context, port)?;
        let gid = self.query_gid(context, port, gid_index)?;
        let buffer = self.register_buffer(context)?;
        let path = Path {
            grh: GlobalRoute {
                sgid_index: gid_index,
                hop_limit: HOP_LIMIT,
                ..GlobalRoute::default()
            },
            is_global: (attributes.link_layer == IBV_LINK_LAYER_ETHERNET).into(),
            port_num: port,
            ..Path::default()
        };
        let create = || -> io::Result<QueuePair> {
            let cq = self.create_cq(context)?;
            let qp = self.create_qp(buffer.domain, cq)?;
            let address = Address {
                gid: gid.raw,
                lid: attributes.lid,
                // SAFETY: `create_qp` has checked the pointer.
                number: unsafe { (*qp).qp_num },
                mtu: attributes.active_mtu,
                buffer: buffer.address,
                rkey: buffer.rkey,
            };
            Ok(QueuePair {
                library: self.0,
                context,
                cq,
                qp,
                key_index,
                lkey: buffer.lkey,
                path,
                address,
            })
        };
        Ok([create()?, create()?])
    }

    fn open_device(&self, name: &str) -> io::Result<*mut Context> {
        // SAFETY: these are the functions' signatures. The list ends with a null pointer, and each name is a C string.
        unsafe {
            let list = call!(self.0, ibv_get_device_list(null_mut() => *mut c_int) -> *mut Handle);
            let mut next = checked(list, "ibv_get_device_list")?;
            while !(*next).is_null() {
                let device = *next;
                let its_name =
                    call!(self.0, ibv_get_device_name(device => Handle) -> *const c_char);
                if CStr::from_ptr(its_name).to_bytes() == name.as_bytes() {
                    let context = call!(self.0, ibv_open_device(device => Handle) -> *mut Context);
                    return checked(context, "ibv_open_device");
                }
                next = next.add(1);
            }
        }
        Err(io::Error::other("libibverbs has no provider for it"))
    }

    fn query_port(&self, context: *mut Context, port: u8) -> io::Result<PortAttributes> {
        let mut attributes = PortAttributes::default();
        // SAFETY: this is the function's signature, the device is open, and `attributes` is large enough.
        let result = unsafe {
            call!(self.0, ibv_query_port(
                context => *mut Context,
                port => u8,
                &mut attributes => *mut PortAttributes
            ) -> c_int)
        };
        succeeded(result, "ibv_query_port")?;
        Ok(attributes)
    }

    fn query_gid(&self, context: *mut Context, port: u8, index: u8) -> io::Result<Gid> {
        let mut gid = Gid::default();
        // SAFETY: this is the function's signature, the device is open, and `gid` is large enough.
        let result = unsafe {
            call!(self.0, ibv_query_gid(
                context => *mut Context,
                port => u8,
                index.into() => c_int,
                &mut gid => *mut Gid
            ) -> c_int)
        };
        succeeded(result, "ibv_query_gid")?;
        Ok(gid)
    }

    fn register_buffer(&self, context: *mut Context) -> io::Result<Buffer> {
        let memory = vec![0u8; BUFFER_SIZE].leak().as_mut_ptr();
        // SAFETY: these are the functions' signatures, each pointer is checked, and the memory is never freed.
        unsafe {
            let domain = call!(self.0, ibv_alloc_pd(context => *mut Context) -> Handle);
            let domain = checked(domain, "ibv_alloc_pd")?;
            let region = call!(self.0, ibv_reg_mr(
                domain => Handle,
                memory => *mut u8,
                BUFFER_SIZE => usize,
                LOCAL_AND_REMOTE_WRITE => u32
            ) -> *mut MemoryRegion);
            let region = &*checked(region, "ibv_reg_mr")?;
            Ok(Buffer {
                domain,
                address: memory as u64,
                lkey: region.lkey,
                rkey: region.rkey,
            })
        }
    }

    fn create_cq(&self, context: *mut Context) -> io::Result<Handle> {
        let cq_context = null_mut();
        let channel = null_mut();
        let completion_vector = 0;
        // SAFETY: this is the function's signature, the device is open, and the other pointers may be null.
        let cq = unsafe {
            call!(self.0, ibv_create_cq(
                context => *mut Context,
                COMPLETION_QUEUE_SIZE => c_int,
                cq_context => Handle,
                channel => Handle,
                completion_vector => c_int
            ) -> Handle)
        };
        checked(cq, "ibv_create_cq")
    }

    fn create_qp(&self, domain: Handle, cq: Handle) -> io::Result<*mut Qp> {
        let mut init = QpInit {
            qp_context: null_mut(),
            send_cq: cq,
            recv_cq: cq,
            srq: null_mut(),
            cap: QpCapacities {
                max_send_wr: 2,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_RC,
            sq_sig_all: 1,
        };
        // SAFETY: this is the function's signature, and both handles were checked when they were made.
        let qp = unsafe {
            call!(self.0, ibv_create_qp(domain => Handle, &mut init => *mut QpInit) -> *mut Qp)
        };
        checked(qp, "ibv_create_qp")
    }
}

/// Registered memory, from which we write and to which the peers write.
struct Buffer {
    domain: Handle,
    address: u64,
    lkey: u32,
    rkey: u32,
}

/// What has become of a queue pair's last write.
pub enum WriteStatus {
    Pending,
    Acknowledged,
    Failed,
}

/// One end of a reliable connection to a neighbour.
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
        let mut path = self.path;
        path.grh.dgid = Gid { raw: peer.gid };
        path.dlid = peer.lid;
        for Transition { state, mask } in [TO_INIT, TO_READY_TO_RECEIVE, TO_READY_TO_SEND] {
            let mut attributes = QpAttributes {
                qp_state: state,
                path_mtu: self.address.shared_mtu(peer),
                dest_qp_num: peer.number,
                qp_access_flags: LOCAL_AND_REMOTE_WRITE,
                ah_attr: path,
                pkey_index: self.key_index,
                max_rd_atomic: 1,
                max_dest_rd_atomic: 1,
                min_rnr_timer: NOT_READY_TIMER,
                port_num: path.port_num,
                timeout: TIMEOUT,
                retry_cnt: RETRIES,
                ..QpAttributes::default()
            };
            // SAFETY: this is the function's signature, and both pointers are valid.
            let result = unsafe {
                call!(self.library, ibv_modify_qp(
                    self.qp => *mut Qp,
                    &mut attributes => *mut QpAttributes,
                    mask => c_int
                ) -> c_int)
            };
            succeeded(result, "ibv_modify_qp")?;
        }
        Ok(())
    }

    /// Starts an RDMA write of `length` bytes into the peer's buffer.
    pub fn write(&self, peer: &Address, length: u32) -> io::Result<()> {
        let mut piece = Piece {
            addr: self.address.buffer,
            length: length.min(BUFFER_SIZE as u32),
            lkey: self.lkey,
        };
        let mut request = WorkRequest {
            wr_id: 0,
            next: null_mut(),
            sg_list: &mut piece,
            num_sge: 1,
            opcode: IBV_WR_RDMA_WRITE,
            send_flags: 0,
            imm_data: 0,
            remote_addr: peer.buffer,
            rkey: peer.rkey,
            rest_of_unions: Default::default(),
        };
        let mut rejected = null_mut();
        // SAFETY: the provider has filled the table in, and copies the request before it returns.
        let result =
            unsafe { ((*self.context).ops.post_send)(self.qp, &mut request, &mut rejected) };
        succeeded(result, "ibv_post_send")
    }

    /// Takes the completion of the last write from the queue, if it is there.
    pub fn poll(&self) -> WriteStatus {
        let mut completion = Completion::default();
        // SAFETY: the provider has filled the table in, and there is room for one completion.
        let count = unsafe { ((*self.context).ops.poll_cq)(self.cq, 1, &mut completion) };
        match count {
            0 => WriteStatus::Pending,
            1 if completion.status == IBV_WC_SUCCESS => WriteStatus::Acknowledged,
            _ => WriteStatus::Failed,
        }
    }
}

#[cfg(test)]
mod tests;
