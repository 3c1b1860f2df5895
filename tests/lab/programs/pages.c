/* pages READS FILE | pages READS MIB: reads that many random pages of a mapped file, or of a heap that it has filled. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int file = open(argv[2], O_RDONLY);
    size_t size = file < 0 ? strtoul(argv[2], NULL, 10) << 20 : (size_t)lseek(file, 0, SEEK_END);
    volatile char *memory = file < 0 ? memset(malloc(size), 1, size) : mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
    for (long reads = atol(argv[1]); reads > 0; reads--)
        memory[(size_t)random() % size];
    puts("pages done");
    return 0;
}
