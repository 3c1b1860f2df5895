//! Compares `abi.rs` with rdma-core's own header, by compiling a C file of static assertions.

use super::abi::*;
use std::io::{self, Write};
use std::mem::offset_of;
use std::process::Command;

const INCLUDES: &str = "#include <stddef.h>\n#include <infiniband/verbs.h>\n";

/// How much of the header's type one of our structs covers.
enum Extent {
    Whole,
    /// The library allocates the struct, and we read only its first fields.
    Prefix,
    /// We allocate the struct, with room for fields that later releases add.
    WithSpareRoom,
}

fn assertion(condition: String) -> String {
    format!("_Static_assert({condition}, \"{condition}\");\n")
}

fn type_assertions<T>(c_type: &str, extent: Extent) -> String {
    let relation = match extent {
        Extent::Whole => "==",
        Extent::Prefix => ">=",
        Extent::WithSpareRoom => "<=",
    };
    let size = assertion(format!("sizeof({c_type}) {relation} {}", size_of::<T>()));
    let alignment = assertion(format!("_Alignof({c_type}) == {}", align_of::<T>()));
    size + &alignment
}

/// The last argument is never called. It only supplies the type of the field.
fn field_assertions<T, Field>(
    c_type: &str,
    c_field: &str,
    offset: usize,
    _: fn(&T) -> &Field,
) -> String {
    // `ContextOps` is itself only a prefix, so it is smaller than the header's table.
    let relation = if c_field == "ops" { ">=" } else { "==" };
    let size = size_of::<Field>();
    let place = assertion(format!("offsetof({c_type}, {c_field}) == {offset}"));
    let width = assertion(format!(
        "sizeof((({c_type} *)0)->{c_field}) {relation} {size}"
    ));
    place + &width
}

macro_rules! c_name {
    ($field:ident) => {
        stringify!($field)
    };
    ($field:ident $c_field:literal) => {
        $c_field
    };
}

/// Makes the assertions for a struct and its fields. `as` gives the name in C where it differs.
macro_rules! layout {
    ($type:ty as $c_type:literal, $extent:ident: $($field:ident $(as $c_field:literal)?,)*) => {{
        let mut source = type_assertions::<$type>($c_type, Extent::$extent);
        $(
            let c_field = c_name!($field $($c_field)?);
            let offset = offset_of!($type, $field);
            source += &field_assertions($c_type, c_field, offset, |value: &$type| &value.$field);
        )*
        source
    }};
}

macro_rules! constants {
    ($($name:ident,)*) => {
        [$(assertion(format!("{} == {}", stringify!($name), $name))),*].concat()
    };
}

fn all_assertions() -> String {
    let mut source = constants! {
        IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, IBV_LINK_LAYER_ETHERNET, IBV_MTU_256,
        IBV_MTU_4096, IBV_QPT_RC, IBV_WC_SUCCESS, IBV_WR_RDMA_WRITE, IBV_QPS_INIT, IBV_QPS_RTR,
        IBV_QPS_RTS, IBV_QP_STATE, IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_AV,
        IBV_QP_PATH_MTU, IBV_QP_TIMEOUT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_RQ_PSN,
        IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER, IBV_QP_SQ_PSN, IBV_QP_MAX_DEST_RD_ATOMIC,
        IBV_QP_DEST_QPN,
    };
    source += &layout! { Context as "struct ibv_context", Prefix:
        device, ops,
    };
    source += &layout! { ContextOps as "struct ibv_context_ops", Prefix:
        _compat_query_device, _compat_query_port, _compat_alloc_pd, _compat_dealloc_pd,
        _compat_reg_mr, _compat_rereg_mr, _compat_dereg_mr, alloc_mw, bind_mw, dealloc_mw,
        _compat_create_cq, poll_cq, req_notify_cq, _compat_cq_event, _compat_resize_cq,
        _compat_destroy_cq, _compat_create_srq, _compat_modify_srq, _compat_query_srq,
        _compat_destroy_srq, post_srq_recv, _compat_create_qp, _compat_query_qp, _compat_modify_qp,
        _compat_destroy_qp, post_send,
    };
    source += &layout! { PortAttributes as "struct ibv_port_attr", WithSpareRoom:
        state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz, bad_pkey_cntr,
        qkey_viol_cntr, pkey_tbl_len, lid, sm_lid, lmc, max_vl_num, sm_sl, subnet_timeout,
        init_type_reply, active_width, active_speed, phys_state, link_layer, flags, port_cap_flags2,
    };
    source += &layout! { MemoryRegion as "struct ibv_mr", Whole:
        context, pd, addr, length, handle, lkey, rkey,
    };
    source += &layout! { Qp as "struct ibv_qp", Prefix:
        context, qp_context, pd, send_cq, recv_cq, srq, handle, qp_num,
    };
    source += &layout! { QpCapacities as "struct ibv_qp_cap", Whole:
        max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data,
    };
    source += &layout! { QpInit as "struct ibv_qp_init_attr", Whole:
        qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all,
    };
    source += &layout! { Gid as "union ibv_gid", Whole:
        raw,
    };
    source += &layout! { GlobalRoute as "struct ibv_global_route", Whole:
        dgid, flow_label, sgid_index, hop_limit, traffic_class,
    };
    source += &layout! { Path as "struct ibv_ah_attr", Whole:
        grh, dlid, sl, src_path_bits, static_rate, is_global, port_num,
    };
    source += &layout! { QpAttributes as "struct ibv_qp_attr", Whole:
        qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num,
        qp_access_flags, cap, ah_attr, alt_ah_attr, pkey_index, alt_pkey_index, en_sqd_async_notify,
        sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt,
        rnr_retry, alt_port_num, alt_timeout, rate_limit,
    };
    source += &layout! { Piece as "struct ibv_sge", Whole:
        addr, length, lkey,
    };
    source += &layout! { WorkRequest as "struct ibv_send_wr", Whole:
        wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data, remote_addr as
        "wr.rdma.remote_addr", rkey as "wr.rdma.rkey",
    };
    source += &layout! { Completion as "struct ibv_wc", Whole:
        wr_id, status, opcode, vendor_err, byte_len, imm_data, qp_num, src_qp, wc_flags, pkey_index,
        slid, sl, dlid_path_bits,
    };
    source
}

/// `Err` has the compiler's messages, or the reason why it did not start.
fn compile(assertions: &str) -> Result<(), String> {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("layouts.c");
    std::fs::write(&file, format!("{INCLUDES}{assertions}")).unwrap();
    let compiler = std::env::var("PREFLIGHT_TEST_CC").unwrap_or("cc".into());
    let output = Command::new(&compiler)
        .arg("-fsyntax-only")
        .arg(&file)
        .output()
        .map_err(|error| format!("cannot run {compiler}: {error}"))?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    Ok(())
}

#[test]
fn layouts_and_constants_are_those_of_rdma_cores_header() {
    if let Err(why) = compile("") {
        let lack = "the verbs layouts need a C compiler and infiniband/verbs.h";
        assert!(std::env::var_os("CI").is_none(), "{lack}: {why}");
        // The test runner hides what `eprintln!` prints in a test that passes.
        let notice = format!("SKIPPED: {lack}. `make tools` installs what is missing.\n");
        io::stderr().write_all(notice.as_bytes()).unwrap();
        return;
    }
    if let Err(messages) = compile(&all_assertions()) {
        panic!("abi.rs differs from infiniband/verbs.h:\n{messages}");
    }
    let wrong = assertion(format!("IBV_QP_AV == {IBV_QP_PATH_MTU}"));
    assert!(compile(&wrong).is_err(), "a wrong constant went unnoticed");
}
