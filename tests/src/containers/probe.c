/* probe FAMILY TYPE: makes a socket, and says whether it could. It sends nothing. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    long made = syscall(SYS_socket, strtol(argv[1], NULL, 0), strtol(argv[2], NULL, 0), 0);
    puts(made < 0 ? strerror(errno) : "opened");
    return made < 0;
}
