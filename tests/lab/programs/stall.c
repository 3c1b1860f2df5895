/* stall DIR [hard]: mounts a file system that never answers, like a dead file server. Prints the pid to end.
 * With `hard` it accepts each request, after which not even SIGKILL ends the process that made it. */
#include <fcntl.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <sys/mount.h>
#include <unistd.h>

static int swallow_requests(int fuse) {
    static char request[1 << 17];
    struct {
        struct fuse_out_header header;
        struct fuse_init_out init;
    } greeting = {.header.len = sizeof greeting, .init = {.major = 7, .minor = FUSE_KERNEL_MINOR_VERSION}};
    if (read(fuse, request, sizeof request) < 0)
        return 1;
    greeting.header.unique = ((struct fuse_in_header *)request)->unique;
    if (write(fuse, &greeting, sizeof greeting) < 0)
        return 1;
    while (read(fuse, request, sizeof request) > 0) {
    }
    return 0;
}

int main(int argc, char **argv) {
    char options[128];
    int fuse = open("/dev/fuse", O_RDWR);
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", fuse);
    if (argc < 2 || mount("stall", argv[1], "fuse", 0, options)) {
        perror("mount");
        return 1;
    }
    pid_t server = fork();
    if (server)
        return printf("%d\n", server) < 0;
    for (int fd = 0; fd < 3; fd++)
        close(fd);
    return argc > 2 ? swallow_requests(fuse) : pause();
}
