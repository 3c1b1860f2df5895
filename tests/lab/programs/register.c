/* register MIB [DEVICE]: registers memory with an RDMA device, as MPI and NCCL do. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    size_t size = strtoul(argv[1], NULL, 10) << 20;
    const char *name = argc > 2 ? argv[2] : "rxe0";
    struct ibv_device **device = ibv_get_device_list(NULL);
    while (device && *device && strcmp(ibv_get_device_name(*device), name))
        device++;
    struct ibv_context *context = device && *device ? ibv_open_device(*device) : NULL;
    if (!context) {
        fprintf(stderr, "cannot open %s\n", name);
        return 1;
    }
    if (!ibv_reg_mr(ibv_alloc_pd(context), malloc(size), size, IBV_ACCESS_LOCAL_WRITE)) {
        perror("ibv_reg_mr");
        return 1;
    }
    printf("registered %s MiB on %s\n", argv[1], name);
    return 0;
}
