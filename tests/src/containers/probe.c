/* probe FAMILY TYPE [socketcall]: makes a socket, and says whether it could. It sends nothing. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* As a 32-bit x86 program would, with the arguments where seccomp cannot read them. */
static long by_socketcall(int family, int type) {
    long made = -ENOSYS;
#ifdef __x86_64__
    int *arguments = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    arguments[0] = family;
    arguments[1] = type;
    __asm__ volatile("int $0x80" : "=a"(made) : "a"(102), "b"(1), "c"(arguments) : "memory", "r8", "r9", "r10", "r11");
#endif
    errno = -(int)made;
    return (int)made;
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    long family = strtol(argv[1], NULL, 0), type = strtol(argv[2], NULL, 0);
    long made = argc > 3 ? by_socketcall(family, type) : syscall(SYS_socket, family, type, 0);
    puts(made < 0 ? strerror(errno) : "opened");
    return made < 0;
}
