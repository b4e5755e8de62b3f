/* A client for musl, linked statically: it shares no resolver or socket code with the others. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/io_uring.h>
#include <netdb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct addrinfo *target;
static pthread_barrier_t start;
static atomic_long connected, refused;
static long each, ports;

static void fail(const char *cause) {
    puts(cause);
    exit(1);
}

/* Sends standard input to every address, and waits for an answer. */
static void fetch(void) {
    static char data[4096];
    ssize_t length = read(0, data, sizeof data);
    for (struct addrinfo *to = target; to; to = to->ai_next) {
        int sock = socket(to->ai_family, SOCK_STREAM, 0);
        char first;
        if (connect(sock, to->ai_addr, to->ai_addrlen) || send(sock, data, length, MSG_NOSIGNAL) < 0)
            fail(strerror(errno));
        if (read(sock, &first, 1) != 1) fail("cut");
        puts(to->ai_family == AF_INET ? "IPv4" : "IPv6");
    }
}

static void *connect_often(void *unused) {
    struct sockaddr_storage to;
    memcpy(&to, target->ai_addr, target->ai_addrlen);
    in_port_t *port = &((struct sockaddr_in *)&to)->sin_port, first = ntohs(*port);
    int sock = socket(to.ss_family, SOCK_STREAM, 0);
    pthread_barrier_wait(&start);
    for (long attempt = 0; attempt < each; attempt++) {
        *port = htons(first + attempt % ports);
        if (connect(sock, (struct sockaddr *)&to, target->ai_addrlen) == 0) {
            connected++;
            close(sock);
            sock = socket(to.ss_family, SOCK_STREAM, 0);
        } else if (errno == EPERM) {
            refused++;
        } else {
            fail(strerror(errno));
        }
    }
    return unused;
}

static void flood(int threads) {
    pthread_t ids[threads];
    pthread_barrier_init(&start, 0, threads);
    for (int i = 0; i < threads; i++) pthread_create(&ids[i], 0, connect_often, 0);
    for (int i = 0; i < threads; i++) pthread_join(ids[i], 0);
    printf("%ld connected, %ld refused\n", connected, refused);
}

/* Runs one operation on a worker thread of the kernel's, and returns its result. */
static int submit(struct io_uring_sqe operation) {
    struct io_uring_params params = {0};
    int ring = syscall(SYS_io_uring_setup, 1, &params);
    if (ring < 0) fail("no io_uring");
    char *queues = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    operation.flags = IOSQE_ASYNC;
    *entry = operation;
    *(atomic_uint *)(queues + params.sq_off.tail) = 1;
    if (syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, 0, 0) < 0) fail(strerror(errno));
    int result = ((struct io_uring_cqe *)(queues + params.cq_off.cqes))->res;
    if (result < 0) fail(strerror(-result));
    return result;
}

static void through_ring(int type) {
    int sock = submit((struct io_uring_sqe){.opcode = IORING_OP_SOCKET, .fd = target->ai_family, .off = type});
    submit((struct io_uring_sqe){
        .opcode = IORING_OP_CONNECT, .fd = sock, .addr = (long)target->ai_addr, .off = target->ai_addrlen});
    char data[] = "ping";
    submit((struct io_uring_sqe){.opcode = IORING_OP_SEND, .fd = sock, .addr = (long)data, .len = 4});
    submit((struct io_uring_sqe){.opcode = IORING_OP_RECV, .fd = sock, .addr = (long)data, .len = 4});
    puts("ok");
}

/* client HOST PORT fetch | ring-tcp | ring-udp | flood THREADS ATTEMPTS-EACH PORTS */
int main(int count, char **words) {
    int error = getaddrinfo(words[1], words[2], &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &target);
    if (error) fail(gai_strerror(error));
    if (count == 7) {
        each = atol(words[5]);
        ports = atol(words[6]);
        flood(atoi(words[4]));
    } else if (strcmp(words[3], "fetch") == 0) {
        fetch();
    } else {
        through_ring(strcmp(words[3], "ring-tcp") == 0 ? SOCK_STREAM : SOCK_DGRAM);
    }
}
