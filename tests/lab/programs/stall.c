/* stall DIR: mounts a file system that never answers, like a dead file server. Prints the pid to end. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mount.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char options[128];
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other",
             open("/dev/fuse", O_RDWR));
    if (argc < 2 || mount("stall", argv[1], "fuse", 0, options)) {
        perror("mount");
        return 1;
    }
    pid_t server = fork();
    if (server)
        return printf("%d\n", server) < 0;
    for (int fd = 0; fd < 3; fd++)
        close(fd);
    return pause();
}
