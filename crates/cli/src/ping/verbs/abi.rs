//! The types and constants of libibverbs' stable ABI 1.1 that a ping uses.
//!
//! Fields and constants have the names that they have in `infiniband/verbs.h`, and a test compares them with it.

use std::ffi::{c_int, c_void};

pub const IBV_ACCESS_LOCAL_WRITE: u32 = 1 << 0;
pub const IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const IBV_MTU_256: c_int = 1;
pub const IBV_MTU_4096: c_int = 5;
pub const IBV_QPT_RC: c_int = 2;
pub const IBV_WC_SUCCESS: c_int = 0;
pub const IBV_WR_RDMA_WRITE: c_int = 0;

// A queue pair goes through these states: initialised, ready to receive, and ready to send.
pub const IBV_QPS_INIT: c_int = 1;
pub const IBV_QPS_RTR: c_int = 2;
pub const IBV_QPS_RTS: c_int = 3;

// Each of these bits tells `ibv_modify_qp` to read one field of `QpAttributes`.
pub const IBV_QP_STATE: c_int = 1 << 0;
pub const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
pub const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
pub const IBV_QP_PORT: c_int = 1 << 5;
pub const IBV_QP_AV: c_int = 1 << 7;
pub const IBV_QP_PATH_MTU: c_int = 1 << 8;
pub const IBV_QP_TIMEOUT: c_int = 1 << 9;
pub const IBV_QP_RETRY_CNT: c_int = 1 << 10;
pub const IBV_QP_RNR_RETRY: c_int = 1 << 11;
pub const IBV_QP_RQ_PSN: c_int = 1 << 12;
pub const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub const IBV_QP_SQ_PSN: c_int = 1 << 16;
pub const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub const IBV_QP_DEST_QPN: c_int = 1 << 20;

/// A pointer that we pass on or pass over, and never follow.
pub type Handle = *mut c_void;

pub type PollCq =
    unsafe extern "C" fn(cq: Handle, num_entries: c_int, wc: *mut Completion) -> c_int;
pub type PostSend =
    unsafe extern "C" fn(qp: *mut Qp, wr: *mut WorkRequest, bad_wr: *mut *mut WorkRequest) -> c_int;

/// The start of `ibv_context`, an open device.
#[repr(C)]
pub struct Context {
    pub device: Handle,
    pub ops: ContextOps,
}

/// The start of `ibv_context_ops`. Posting and polling are inline functions, which call the provider through this table.
#[repr(C)]
pub struct ContextOps {
    pub _compat_query_device: Handle,
    pub _compat_query_port: Handle,
    pub _compat_alloc_pd: Handle,
    pub _compat_dealloc_pd: Handle,
    pub _compat_reg_mr: Handle,
    pub _compat_rereg_mr: Handle,
    pub _compat_dereg_mr: Handle,
    pub alloc_mw: Handle,
    pub bind_mw: Handle,
    pub dealloc_mw: Handle,
    pub _compat_create_cq: Handle,
    pub poll_cq: PollCq,
    pub req_notify_cq: Handle,
    pub _compat_cq_event: Handle,
    pub _compat_resize_cq: Handle,
    pub _compat_destroy_cq: Handle,
    pub _compat_create_srq: Handle,
    pub _compat_modify_srq: Handle,
    pub _compat_query_srq: Handle,
    pub _compat_destroy_srq: Handle,
    pub post_srq_recv: Handle,
    pub _compat_create_qp: Handle,
    pub _compat_query_qp: Handle,
    pub _compat_modify_qp: Handle,
    pub _compat_destroy_qp: Handle,
    pub post_send: PostSend,
}

/// `ibv_port_attr`, which `ibv_query_port` fills in.
#[repr(C)]
#[derive(Default)]
pub struct PortAttributes {
    pub state: c_int,
    pub max_mtu: c_int,
    pub active_mtu: c_int,
    pub gid_tbl_len: c_int,
    pub port_cap_flags: u32,
    pub max_msg_sz: u32,
    pub bad_pkey_cntr: u32,
    pub qkey_viol_cntr: u32,
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub sm_lid: u16,
    pub lmc: u8,
    pub max_vl_num: u8,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub init_type_reply: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub phys_state: u8,
    pub link_layer: u8,
    pub flags: u8,
    pub port_cap_flags2: u16,
    /// The struct grows between releases, and a newer library must not write past its end.
    pub spare_room: [u32; 23],
}

/// `ibv_mr`, memory that is registered with a device.
#[repr(C)]
pub struct MemoryRegion {
    pub context: *mut Context,
    pub pd: Handle,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// The start of `ibv_qp`, a queue pair.
#[repr(C)]
pub struct Qp {
    pub context: *mut Context,
    pub qp_context: Handle,
    pub pd: Handle,
    pub send_cq: Handle,
    pub recv_cq: Handle,
    pub srq: Handle,
    pub handle: u32,
    pub qp_num: u32,
}

/// `ibv_qp_cap`, the sizes of the two queues.
#[repr(C)]
#[derive(Default)]
pub struct QpCapacities {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// `ibv_qp_init_attr`, the argument of `ibv_create_qp`.
#[repr(C)]
pub struct QpInit {
    pub qp_context: Handle,
    pub send_cq: Handle,
    pub recv_cq: Handle,
    pub srq: Handle,
    pub cap: QpCapacities,
    pub qp_type: c_int,
    pub sq_sig_all: c_int,
}

/// `ibv_gid`, the global address of a port.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct Gid {
    pub raw: [u8; 16],
}

/// `ibv_global_route`, the part of a path that Ethernet needs.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// `ibv_ah_attr`, the path to a peer.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Path {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

/// `ibv_qp_attr`. `ibv_modify_qp` reads only the fields that its mask names.
#[repr(C)]
#[derive(Default)]
pub struct QpAttributes {
    pub qp_state: c_int,
    pub cur_qp_state: c_int,
    pub path_mtu: c_int,
    pub path_mig_state: c_int,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: QpCapacities,
    pub ah_attr: Path,
    pub alt_ah_attr: Path,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

/// `ibv_sge`, a piece of local memory to send.
#[repr(C)]
pub struct Piece {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// `ibv_send_wr`, with its unions as an RDMA write uses them.
#[repr(C)]
pub struct WorkRequest {
    pub wr_id: u64,
    pub next: *mut WorkRequest,
    pub sg_list: *mut Piece,
    pub num_sge: c_int,
    pub opcode: c_int,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    /// The unions go on with fields that only other opcodes use.
    pub rest_of_unions: [u32; 19],
}

/// `ibv_wc`, the result of a work request.
#[repr(C)]
#[derive(Default)]
pub struct Completion {
    pub wr_id: u64,
    pub status: c_int,
    pub opcode: c_int,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

// These hold on every target that we build for, also where the tests do not run.
const _: () = assert!(size_of::<QpAttributes>() == 144);
const _: () = assert!(size_of::<WorkRequest>() == 128);
const _: () = assert!(size_of::<Path>() == 32);
