/* A tfstream producer in C: a swinging spring, stored once and in order across restarts of the daemon.
 *
 *     make && build/producer tcp://127.0.0.1:7450 spring [COUNT]
 *
 * It runs for COUNT samples, or until Ctrl-C. It takes keys from TFSTREAM_KEYS. One batch is in flight at a time, and
 * is kept until the daemon has it on disk. docs/protocol.md and docs/schema.md describe the messages and the rows.
 */
#include <inttypes.h>
#include <jansson.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>
#include <zmq.h>

#include "messages.pb-c.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rows are little-endian");

/* A row has the schema's fields in order, with no padding. */
static char SCHEMA[] = "{\"version\": 1, \"fields\": ["
                       "{\"path\": [\"t\"], \"dtype\": \"int64\"},"
                       "{\"path\": [\"state\"], \"dtype\": \"float32\", \"shape\": [2]},"
                       "{\"path\": [\"rising\"], \"dtype\": \"bool\"}]}";
typedef struct __attribute__((packed)) {
    int64_t t;
    float state[2];
    bool rising;
} Row;

enum { FIELDS = 3, BATCH = 1024, HELLO_MS = 250, PING_MS = 500, RECONNECT_MS = 10000, GIVE_UP_MS = 300000 };

typedef Tfstream__Wire__Request Request;
typedef Tfstream__Wire__Reply Reply;

typedef struct {
    char *address, *stream;
    char process[80]; /* its name in `tfstream ls --producers` */
    void *context, *socket;
    uint8_t id[16], identity[64];
    size_t identity_size;
    uint64_t hello;  /* the id of the newest Hello */
    bool welcomed;   /* that Hello has been answered */
    bool paused;     /* the window is 0 */
    uint64_t next;   /* the number to send next in this session */
    uint64_t made, sent, confirmed, seen;
} Producer;

static volatile sig_atomic_t interrupted;

static void interrupt(int number) {
    interrupted = 1;
    signal(number, SIG_DFL); /* a second one does not wait */
}

static _Noreturn void fail(const Producer *p, const char *why) {
    fprintf(stderr, "%s (%" PRIu64 " samples are unconfirmed)\n", why, p->made - p->confirmed);
    exit(1);
}

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void use_keys(Producer *p, const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) fail(p, "cannot open the file in TFSTREAM_KEYS");
    char line[1024], word[8], hex[65], address[2], secret[41] = "", daemon[41] = "", public[41];
    while (fgets(line, sizeof line, file)) {
        uint8_t key[32];
        if (sscanf(line, "%7s %64[0-9a-fA-F] %1[^#\r\n]", word, hex, address) != 2 || strlen(hex) != 64) continue;
        for (int i = 0; i < 32; i++) sscanf(hex + 2 * i, "%2hhx", &key[i]);
        if (!strcmp(word, "secret")) zmq_z85_encode(secret, key, 32);
        if (!strcmp(word, "daemon")) zmq_z85_encode(daemon, key, 32);
    }
    fclose(file);
    if (!*secret || !*daemon) fail(p, "TFSTREAM_KEYS must name a file from: tfstream keygen NAME --daemon daemon.pub");
    if (zmq_curve_public(public, secret) || zmq_setsockopt(p->socket, ZMQ_CURVE_SERVERKEY, daemon, 41) ||
        zmq_setsockopt(p->socket, ZMQ_CURVE_PUBLICKEY, public, 41) ||
        zmq_setsockopt(p->socket, ZMQ_CURVE_SECRETKEY, secret, 41))
        fail(p, "this libzmq has no CURVE");
}

static void new_session(Producer *p) {
    p->hello++;
    p->welcomed = false;
}

static void connect_afresh(Producer *p) {
    const char *keys = getenv("TFSTREAM_KEYS");
    int linger_ms = 100;
    if (p->socket) zmq_close(p->socket);
    p->socket = zmq_socket(p->context, ZMQ_DEALER);
    zmq_setsockopt(p->socket, ZMQ_LINGER, &linger_ms, sizeof linger_ms);
    if (keys && *keys) use_keys(p, keys);
    if (zmq_connect(p->socket, p->address)) fail(p, "the address must be tcp://HOST:PORT or ipc://PATH");
    new_session(p);
}

/* A request that cannot be queued is lost, as it could be on the way. */
static void send_request(Producer *p, Request *request, const void *body, size_t body_size) {
    request->version = 1;
    uint32_t size = (uint32_t)tfstream__wire__request__get_packed_size(request);
    zmq_msg_t message;
    if (zmq_msg_init_size(&message, sizeof size + size + body_size)) fail(p, "out of memory");
    uint8_t *data = zmq_msg_data(&message);
    memcpy(data, &size, sizeof size);
    tfstream__wire__request__pack(request, data + sizeof size);
    if (body_size) memcpy(data + sizeof size + size, body, body_size);
    zmq_msg_send(&message, p->socket, ZMQ_DONTWAIT);
    zmq_msg_close(&message);
}

static void send_hello(Producer *p) {
    Tfstream__Wire__Hello hello = TFSTREAM__WIRE__HELLO__INIT;
    hello.producer = (ProtobufCBinaryData){sizeof p->id, p->id};
    hello.schema = SCHEMA;
    hello.process = p->process;
    hello.confirmed = p->confirmed, hello.sent = p->sent, hello.seen = p->seen;
    Request request = TFSTREAM__WIRE__REQUEST__INIT;
    request.id = p->hello, request.stream = p->stream;
    request.identity = (ProtobufCBinaryData){p->identity_size, p->identity};
    request.kind_case = TFSTREAM__WIRE__REQUEST__KIND_HELLO, request.hello = &hello;
    send_request(p, &request, NULL, 0);
}

/* Sends what this session has not sent of `rows`, the first of which has the number `first`. */
static void send_rows(Producer *p, const Row *rows, uint64_t first) {
    Tfstream__Wire__Append append = TFSTREAM__WIRE__APPEND__INIT;
    append.number = p->next, append.count = (uint32_t)(p->made - p->next);
    Request request = TFSTREAM__WIRE__REQUEST__INIT;
    request.fields = FIELDS;
    request.kind_case = TFSTREAM__WIRE__REQUEST__KIND_APPEND, request.append = &append;
    send_request(p, &request, rows + (p->next - first), append.count * sizeof *rows);
    p->next = p->sent = p->made;
}

static void send_ping(Producer *p, Tfstream__Wire__Request__KindCase ping_or_bye) {
    Tfstream__Wire__Ping ping = TFSTREAM__WIRE__PING__INIT;
    ping.sent = p->next;
    Request request = TFSTREAM__WIRE__REQUEST__INIT;
    request.kind_case = ping_or_bye, request.ping = &ping;
    send_request(p, &request, NULL, 0);
}

/* The daemon has compared types and shapes. But an existing stream may have the fields in another order. */
static bool same_order(const char *stream_schema) {
    json_t *ours = json_loads(SCHEMA, 0, NULL), *theirs = json_loads(stream_schema, 0, NULL);
    bool same = true;
    for (size_t i = 0; i < FIELDS; i++) {
        json_t *a = json_array_get(json_object_get(ours, "fields"), i);
        json_t *b = json_array_get(json_object_get(theirs, "fields"), i);
        same &= json_equal(json_object_get(a, "path"), json_object_get(b, "path"));
    }
    json_decref(ours), json_decref(theirs);
    return same;
}

static void take_reply(Producer *p, const Reply *reply) {
    if (reply->refusal) {
        if (reply->refusal->kind != TFSTREAM__WIRE__REFUSAL__KIND__RETRY) fail(p, reply->refusal->message);
        if (p->welcomed) new_session(p);
        return;
    }
    bool welcome = reply->welcome && reply->state && reply->id == p->hello && !p->welcomed;
    if (welcome) {
        if (reply->state->identity.len > sizeof p->identity || !same_order(reply->state->schema))
            fail(p, "the stream has its fields in another order. Use a new stream");
        p->identity_size = reply->state->identity.len;
        memcpy(p->identity, reply->state->identity.data, p->identity_size);
        p->welcomed = true, p->next = reply->welcome->expected;
    }
    if (reply->ack && p->welcomed) {
        if (reply->ack->durable > p->confirmed) p->confirmed = reply->ack->durable;
        if (reply->ack->end > p->seen) p->seen = reply->ack->end;
        if (!reply->ack->window && !p->paused) fprintf(stderr, "the daemon is waiting for %s\n", reply->ack->pause);
        p->paused = !reply->ack->window;
    }
    if (welcome && reply->state->finished && p->confirmed < p->made) fail(p, "the stream is finished");
}

static bool receive(Producer *p, long timeout_ms) {
    zmq_pollitem_t item = {.socket = p->socket, .events = ZMQ_POLLIN};
    zmq_msg_t message;
    zmq_msg_init(&message);
    bool came = zmq_poll(&item, 1, timeout_ms) > 0 && zmq_msg_recv(&message, p->socket, ZMQ_DONTWAIT) >= 0;
    if (came) {
        Reply *reply = tfstream__wire__reply__unpack(NULL, zmq_msg_size(&message), zmq_msg_data(&message));
        if (!reply) fail(p, "the answer is not a tfstream daemon's");
        take_reply(p, reply);
        tfstream__wire__reply__free_unpacked(reply, NULL);
    }
    zmq_msg_close(&message);
    return came;
}

/* Returns once the rows are on the daemon's disk. */
static void store(Producer *p, const Row *rows, size_t count) {
    uint64_t first = p->made;
    int64_t began = now_ms(), heard = began, asked = p->welcomed ? began : 0;
    for (p->made += count; p->confirmed < p->made;) {
        int64_t now = now_ms();
        if (now - began > GIVE_UP_MS) fail(p, "gave up after 5 minutes");
        if (now - heard > RECONNECT_MS) {
            fprintf(stderr, "no answer from %s. Is the daemon running, and are the keys right?\n", p->address);
            connect_afresh(p);
            heard = now;
        }
        if (p->welcomed && !p->paused && p->next < p->made) {
            if (p->next < first) fail(p, "the daemon has lost samples that it confirmed");
            send_rows(p, rows, first);
            asked = now;
        } else if (now - asked >= (p->welcomed ? PING_MS : HELLO_MS)) {
            p->welcomed ? send_ping(p, TFSTREAM__WIRE__REQUEST__KIND_PING) : send_hello(p);
            asked = now;
        }
        if (receive(p, 50)) heard = now_ms();
    }
}

int main(int argc, char **argv) {
    char *rest = "";
    int64_t total = argc == 4 ? strtoll(argv[3], &rest, 10) : INT64_MAX;
    if (argc < 3 || argc > 4 || *rest || total < 0) return fprintf(stderr, "Usage: %s ADDRESS STREAM [COUNT]\n", *argv), 2;
    Producer p = {.address = argv[1], .stream = argv[2], .context = zmq_ctx_new()};
    if (getrandom(p.id, sizeof p.id, 0) != sizeof p.id) fail(&p, "no random numbers");
    char host[65] = "";
    gethostname(host, sizeof host - 1);
    snprintf(p.process, sizeof p.process, "%s:%d", host, (int)getpid());
    signal(SIGINT, interrupt), signal(SIGTERM, interrupt);
    connect_afresh(&p);

    static Row rows[BATCH];
    float position = 1, speed = 0;
    for (int64_t t = 0; t < total && !interrupted;) {
        size_t count = 0;
        for (; count < BATCH && t < total; t++) {
            rows[count++] = (Row){t, {position, speed}, speed > 0};
            speed -= position / 64, position += speed / 64;
        }
        store(&p, rows, count);
    }

    send_ping(&p, TFSTREAM__WIRE__REQUEST__KIND_BYE);
    zmq_close(p.socket), zmq_ctx_term(p.context);
    printf("%" PRIu64 " samples are stored\n", p.confirmed);
    return 0;
}
