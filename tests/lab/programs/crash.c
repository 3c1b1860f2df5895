/* crash null|stack|threads|opcode|truncated [GO]: dies in that way, once the file GO exists. */
#include <fcntl.h>
#include <omp.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int recurse(volatile char *before) {
    volatile char frame[512] = {*before};
    return recurse(frame) + frame[1];
}

static void fill_a_large_array(void) {
    volatile char array[40 << 20];
    for (int at = sizeof array - 1; at >= 0; at -= 1024)
        array[at] = 1;
}

int main(int argc, char **argv) {
    while (argc > 2 && access(argv[2], F_OK) != 0)
        usleep(100000);
    if (strcmp(argv[1], "stack") == 0)
        return recurse("");
    if (strcmp(argv[1], "threads") == 0) {
#pragma omp parallel num_threads(2)
        if (omp_get_thread_num() == 1)
            fill_a_large_array();
        return 0;
    }
    if (strcmp(argv[1], "opcode") == 0)
        __asm__("vpxord %zmm0, %zmm0, %zmm0");
    if (strcmp(argv[1], "truncated") == 0)
        return *(char *)mmap(0, 4096, PROT_READ, MAP_SHARED, open("/var/tmp", O_TMPFILE | O_RDWR, 0600), 0);
    /* In libc, and not in this program. */
    return strlen(argv[argc]);
}
