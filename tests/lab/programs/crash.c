/* crash null|stack|truncated [GO]: dies in that way, once the file GO exists. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int recurse(volatile char *before) {
    volatile char frame[512] = {*before};
    return recurse(frame) + frame[1];
}

int main(int argc, char **argv) {
    while (argc > 2 && access(argv[2], F_OK) != 0)
        usleep(100000);
    if (strcmp(argv[1], "stack") == 0)
        return recurse("");
    if (strcmp(argv[1], "truncated") == 0)
        return *(char *)mmap(0, 4096, PROT_READ, MAP_SHARED, open("/var/tmp", O_TMPFILE | O_RDWR, 0600), 0);
    /* In libc, and not in this program. */
    return strlen(argv[argc]);
}
