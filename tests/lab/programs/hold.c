/* hold DEVICE FILE: opens that RDMA device with a completion queue, makes FILE, and waits. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    for (struct ibv_device **device = ibv_get_device_list(NULL); *device; device++) {
        if (strcmp(ibv_get_device_name(*device), argv[1]) == 0 && ibv_create_cq(ibv_open_device(*device), 1, NULL, NULL, 0)) {
            fclose(fopen(argv[2], "w"));
            pause();
        }
    }
    return 1;
}
