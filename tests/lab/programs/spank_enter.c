/* A SPANK plugin that acts in task_init, as pyxis does, when the job's environment asks for it:
 *   LAB_ROOT=DIR    enter DIR in new user, mount and cgroup namespaces, as a fake root
 *   LAB_HOLD=FILE   wait until FILE exists
 *   LAB_LATE=NODE   take ten seconds on that node, like an image import
 */
#define _GNU_SOURCE
#include <sched.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

SPANK_PLUGIN(enter, 1)

static int put(const char *path, const char *format, int id) {
    FILE *file = fopen(path, "w");
    return !file || fprintf(file, format, id) < 0 || fclose(file);
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv) {
    char value[256], host[256];
    int uid = getuid(), gid = getgid();
    gethostname(host, sizeof host);
    if (!spank_getenv(spank, "LAB_LATE", value, sizeof value) && !strcmp(value, host))
        sleep(10);
    while (!spank_getenv(spank, "LAB_HOLD", value, sizeof value) && access(value, F_OK))
        usleep(100000);
    if (spank_getenv(spank, "LAB_ROOT", value, sizeof value))
        return 0;
    if (prctl(PR_SET_DUMPABLE, 1) || unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWCGROUP) ||
        put("/proc/self/setgroups", "deny", 0) || put("/proc/self/uid_map", "0 %d 1", uid) ||
        put("/proc/self/gid_map", "0 %d 1", gid) || mount(value, value, NULL, MS_BIND | MS_REC, NULL) ||
        chdir(value) || syscall(SYS_pivot_root, ".", ".") || umount2(".", MNT_DETACH) || chdir("/")) {
        perror("spank_enter");
        _exit(1);
    }
    return 0;
}
