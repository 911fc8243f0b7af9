/* Replicas that grant everything, fast enough never to be a benchmark's bottleneck.
 *
 * usage: responder SECRET_HEX REPLICAS DELAY_MICROSECONDS KEEP_PORT_FLAG
 * It prints its loopback ports, for server ids 1, 2, ... Each line on standard input is answered
 * with the number of datagrams received so far, and the end of that input ends it.
 * It serves AES keys and requests without guards. Linux only.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <openssl/evp.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { MAX_REPLICAS = 8, BATCH = 16, HELD = 16384, SIZE = 1200, NONCE = 44, TAG = 56, PDU = 72 };

struct reply {
    int64_t due_us;
    int socket, length;
    struct sockaddr_in peer;
    uint8_t data[SIZE];
};

static struct reply held[HELD];
static unsigned first, last, keep_port;
static EVP_CIPHER_CTX *opener, *sealer;

static int64_t now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

/* Turns a request into its grant, in place. Returns 0 if it is not an authentic request. */
static int grant(uint8_t *data, int length, uint64_t server_id) {
    static uint64_t nonce;
    uint8_t *pdu = data + PDU;
    int size = length - PDU, written;
    if (size < 12) return 0;
    EVP_DecryptInit_ex(opener, NULL, NULL, NULL, data + NONCE);
    EVP_DecryptUpdate(opener, NULL, &written, data, TAG);
    EVP_DecryptUpdate(opener, pdu, &written, pdu, size);
    EVP_CIPHER_CTX_ctrl(opener, EVP_CTRL_GCM_SET_TAG, 16, data + TAG);
    if (EVP_DecryptFinal_ex(opener, pdu, &written) <= 0 || memcmp(pdu, "RT", 2)) return 0;

    memcpy(pdu, "RR", 2);
    memset(pdu + 4, 0, 4);
    for (int entry = 0; entry < pdu[10] && 40 + 28 * entry <= size; entry++)
        memset(pdu + 36 + 28 * entry, 0, 2); /* tokens requested becomes a deficit of 0 */
    memcpy(data + 4, &server_id, 8);
    data[36] = keep_port;
    nonce++;
    memcpy(data + NONCE, &nonce, 8);
    EVP_EncryptInit_ex(sealer, NULL, NULL, NULL, data + NONCE);
    EVP_EncryptUpdate(sealer, NULL, &written, data, TAG);
    EVP_EncryptUpdate(sealer, pdu, &written, pdu, size);
    EVP_EncryptFinal_ex(sealer, pdu, &written);
    EVP_CIPHER_CTX_ctrl(sealer, EVP_CTRL_GCM_GET_TAG, 16, data + TAG);
    return 1;
}

static void send_due(void) {
    for (int64_t now = now_us(); first != last && held[first % HELD].due_us <= now; first++) {
        struct reply *reply = &held[first % HELD];
        if (reply->length)
            sendto(reply->socket, reply->data, reply->length, 0, (void *)&reply->peer,
                   sizeof reply->peer);
    }
}

static int receive(int socket, uint64_t server_id, int delay_us) {
    struct mmsghdr messages[BATCH];
    struct iovec buffers[BATCH];
    if (last - first > HELD - BATCH) return 0;
    for (int i = 0; i < BATCH; i++) {
        struct reply *reply = &held[(last + i) % HELD];
        buffers[i] = (struct iovec){reply->data, SIZE};
        messages[i].msg_hdr = (struct msghdr){&reply->peer, sizeof reply->peer, &buffers[i], 1};
    }
    int count = recvmmsg(socket, messages, BATCH, MSG_DONTWAIT, NULL);
    for (int i = 0; i < count; i++) {
        struct reply *reply = &held[last++ % HELD];
        int length = messages[i].msg_len;
        reply->length = grant(reply->data, length, server_id) ? length : 0;
        reply->socket = socket;
        reply->due_us = now_us() + delay_us;
    }
    return count > 0 ? count : 0;
}

int main(int argc, char **argv) {
    if (argc != 5 || strlen(argv[1]) != 64 || atoi(argv[2]) > MAX_REPLICAS) return 2;
    int replicas = atoi(argv[2]), delay_us = atoi(argv[3]), buffer_size = 4 << 20;
    keep_port = atoi(argv[4]);
    uint8_t secret[32];
    for (int i = 0; i < 32; i++) sscanf(argv[1] + 2 * i, "%2hhx", &secret[i]);
    EVP_DecryptInit_ex(opener = EVP_CIPHER_CTX_new(), EVP_aes_256_gcm(), NULL, secret, NULL);
    EVP_EncryptInit_ex(sealer = EVP_CIPHER_CTX_new(), EVP_aes_256_gcm(), NULL, secret, NULL);

    struct pollfd watched[MAX_REPLICAS + 1];
    for (int i = 0; i < replicas; i++) {
        struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
        socklen_t size = sizeof address;
        watched[i] = (struct pollfd){socket(AF_INET, SOCK_DGRAM, 0), POLLIN};
        setsockopt(watched[i].fd, SOL_SOCKET, SO_RCVBUF, &buffer_size, sizeof buffer_size);
        if (bind(watched[i].fd, (void *)&address, size)) return 1;
        getsockname(watched[i].fd, (void *)&address, &size);
        printf("%d ", ntohs(address.sin_port));
    }
    watched[replicas] = (struct pollfd){STDIN_FILENO, POLLIN};
    puts("");
    fflush(stdout);

    for (long received = 0;;) {
        int64_t wait_us = first == last ? 999999 : held[first % HELD].due_us - now_us();
        struct timespec wait = {0, wait_us > 0 ? wait_us * 1000 : 0};
        ppoll(watched, replicas + 1, &wait, NULL);
        for (int i = 0; i < replicas; i++) {
            if (watched[i].revents) received += receive(watched[i].fd, i + 1, delay_us);
            send_due();
        }
        if (watched[replicas].revents) {
            char line[64];
            if (read(STDIN_FILENO, line, sizeof line) <= 0) return 0;
            printf("%ld\n", received);
            fflush(stdout);
        }
    }
}
