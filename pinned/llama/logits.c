// Gives Python the tokens and the raw logits of a GGUF, which no llama.cpp tool prints, and greedy
// generations in batches that do not depend on timing, as llama-server's do.
// It is compiled against each pin's llama.h, whose structs change too often for ctypes.
//
//   tokens MODEL                             text in; int32 BOS (or -1), then int32 tokens out
//   logits MODEL CONTEXT BATCH THREADS GPU   int32 windows of CONTEXT tokens in;
//                                            int32 vocabulary size, then a float32 row a token out
//   greedy MODEL CAP SLOTS THREADS GPU END MORE
//                                            prompts in, each ended by a zero byte; for each token that is
//                                            generated, int32 prompt number, int32 size and its text out
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

static void require(bool holds, const char *failure) {
    if (!holds) {
        fprintf(stderr, "samebits-logits: %s\n", failure);
        exit(1);
    }
}

static void emit(const void *words, size_t count) {
    require(fwrite(words, 4, count, stdout) == count, "cannot write the output");
}

static void *read_input(size_t *size) {
    char *input = NULL;
    *size = 0;
    for (size_t capacity = 1 << 20; !feof(stdin); capacity *= 2) {
        require((input = realloc(input, capacity)) != NULL, "out of memory");
        *size += fread(input + *size, 1, capacity - *size, stdin);
        require(!ferror(stdin), "cannot read the input");
    }
    return input;
}

static void print_tokens(const struct llama_vocab *vocab, const char *text, int32_t size) {
    const int32_t capacity = 3 * size + 8;  // a space can become three byte tokens
    llama_token *tokens = malloc(capacity * sizeof *tokens);
    require(tokens != NULL, "out of memory");
    const int32_t count = llama_tokenize(vocab, text, size, tokens, capacity, false, false);
    require(count >= 0, "cannot tokenise the text");
    const llama_token bos = llama_vocab_get_add_bos(vocab) ? llama_vocab_bos(vocab) : -1;
    emit(&bos, 1);
    emit(tokens, count);
}

static void print_logits(struct llama_model *model, const llama_token *tokens, size_t count,
                         int context, int batch_size, int threads) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = context;
    params.n_batch = params.n_ubatch = batch_size;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *ctx = llama_init_from_model(model, params);
    require(ctx != NULL, "cannot make a context");

    const int32_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    emit(&vocabulary, 1);
    struct llama_batch batch = llama_batch_init(batch_size, 0, 1);
    for (size_t next = 0; next < count;) {
        if (next % context == 0) llama_memory_clear(llama_get_memory(ctx), true);
        batch.n_tokens = 0;
        do {
            const int slot = batch.n_tokens++;
            batch.token[slot] = tokens[next];
            batch.pos[slot] = next % context;
            batch.n_seq_id[slot] = 1;
            batch.seq_id[slot][0] = 0;
            batch.logits[slot] = true;
        } while (++next < count && next % context != 0 && batch.n_tokens < batch_size);
        require(llama_decode(ctx, batch) == 0, "cannot evaluate the tokens");
        for (int slot = 0; slot < batch.n_tokens; slot++) emit(llama_get_logits_ith(ctx, slot), vocabulary);
    }
    llama_batch_free(batch);
    llama_free(ctx);
}

enum { PROMPT_BATCH = 512 };

struct text {
    llama_token *tokens;
    int32_t count;
};

// A slot works through its own run of prompts, so what is evaluated together depends on the input alone.
struct slot {
    int32_t prompt, end, generated;
    llama_token last;
    bool busy;
    struct text cached;
};

struct generation {
    struct llama_context *ctx;
    const struct llama_vocab *vocab;
    struct llama_batch batch;
    struct text *prompts;
    llama_token end, more;
    int cap;
};

static struct text tokenised(const struct llama_vocab *vocab, const char *text, bool with_bos) {
    const int32_t size = strlen(text), capacity = 3 * size + 8;
    struct text result = {malloc(capacity * sizeof(llama_token)), 0};
    require(result.tokens != NULL, "out of memory");
    result.count = llama_tokenize(vocab, text, size, result.tokens, capacity, with_bos, true);
    require(result.count > 0, "cannot tokenise the text");
    return result;
}

static llama_token terminator(const struct llama_vocab *vocab, const char *text) {
    const struct text found = tokenised(vocab, text, false);
    require(found.count == 1, "a terminator is no token of the model");
    return found.tokens[0];
}

static void add(struct llama_batch *batch, llama_token token, int position, int sequence, bool wanted) {
    const int at = batch->n_tokens++;
    batch->token[at] = token;
    batch->pos[at] = position;
    batch->n_seq_id[at] = 1;
    batch->seq_id[at][0] = sequence;
    batch->logits[at] = wanted;
}

// Ties go to the lower token id.
static void pick(struct generation *run, struct slot *slot, int row) {
    const float *logits = llama_get_logits_ith(run->ctx, row);
    llama_token best = 0;
    for (llama_token each = 1, all = llama_vocab_n_tokens(run->vocab); each < all; each++) {
        if (logits[each] > logits[best]) best = each;
    }
    static char piece[1 << 16];
    const int32_t size = llama_token_to_piece(run->vocab, best, piece, sizeof piece, 0, true);
    require(size >= 0, "a token is too long");
    emit((int32_t[]){slot->prompt, size}, 2);
    require(fwrite(piece, 1, size, stdout) == (size_t)size, "cannot write the output");

    const bool done = best == run->end || (best != run->more && llama_vocab_is_eog(run->vocab, best));
    slot->last = best;
    slot->busy = ++slot->generated < run->cap && !done;
    if (!slot->busy) slot->prompt++;
}

static void begin(struct generation *run, struct slot *slot, int sequence) {
    const struct text prompt = run->prompts[slot->prompt];
    int next = 0;
    while (next < slot->cached.count && next < prompt.count - 1 &&
           slot->cached.tokens[next] == prompt.tokens[next]) next++;
    if (!llama_memory_seq_rm(llama_get_memory(run->ctx), sequence, next, -1)) {
        llama_memory_seq_rm(llama_get_memory(run->ctx), sequence, next = 0, -1);  // a recurrent model
    }
    while (next < prompt.count) {
        for (run->batch.n_tokens = 0; next < prompt.count && run->batch.n_tokens < PROMPT_BATCH; next++) {
            add(&run->batch, prompt.tokens[next], next, sequence, next == prompt.count - 1);
        }
        require(llama_decode(run->ctx, run->batch) == 0, "cannot evaluate a prompt");
    }
    slot->cached = prompt;
    slot->generated = 0;
    pick(run, slot, run->batch.n_tokens - 1);
}

static void print_greedy(struct llama_model *model, const char *input, size_t size, int cap, int most_slots,
                         int threads, const char *end, const char *more) {
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    struct generation run = {.vocab = vocab, .end = terminator(vocab, end), .more = terminator(vocab, more),
                             .cap = cap, .batch = llama_batch_init(PROMPT_BATCH, 0, 1)};
    require(size > 0 && input[size - 1] == 0 && most_slots > 0 && most_slots <= PROMPT_BATCH, "bad usage");
    int count = 0, longest = 0;
    for (const char *at = input; at < input + size; at += strlen(at) + 1, count++) {
        require((run.prompts = realloc(run.prompts, (count + 1) * sizeof *run.prompts)) != NULL, "out of memory");
        run.prompts[count] = tokenised(vocab, at, true);
        if (run.prompts[count].count > longest) longest = run.prompts[count].count;
    }
    const int slot_count = count < most_slots ? count : most_slots;
    struct slot slots[PROMPT_BATCH];
    for (int s = 0; s < slot_count; s++) {
        slots[s] = (struct slot){.prompt = s * count / slot_count, .end = (s + 1) * count / slot_count};
    }

    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = slot_count;
    params.n_ctx = (longest + cap + 255) / 256 * 256 * slot_count;
    params.n_batch = params.n_ubatch = PROMPT_BATCH;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.kv_unified = false;
    params.swa_full = true;
    require((run.ctx = llama_init_from_model(model, params)) != NULL, "cannot make a context");

    while (true) {
        for (int s = 0; s < slot_count; s++) {
            while (!slots[s].busy && slots[s].prompt < slots[s].end) begin(&run, &slots[s], s);
        }
        run.batch.n_tokens = 0;
        for (int s = 0; s < slot_count; s++) {
            const struct slot *slot = &slots[s];
            if (slot->busy) add(&run.batch, slot->last, slot->cached.count + slot->generated - 1, s, true);
        }
        if (run.batch.n_tokens == 0) break;
        require(llama_decode(run.ctx, run.batch) == 0, "cannot evaluate the tokens");
        for (int row = 0; row < run.batch.n_tokens; row++) pick(&run, &slots[run.batch.seq_id[row][0]], row);
    }
    llama_batch_free(run.batch);
    llama_free(run.ctx);
}

int main(int argc, char **argv) {
    const bool tokenise = argc == 3 && strcmp(argv[1], "tokens") == 0;
    const bool greedy = argc == 9 && strcmp(argv[1], "greedy") == 0;
    require(tokenise || greedy || (argc == 7 && strcmp(argv[1], "logits") == 0), "bad usage");
    size_t size;
    void *input = read_input(&size);

    llama_backend_init();
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = tokenise;
    params.n_gpu_layers = tokenise ? 0 : atoi(argv[6]);
    struct llama_model *model = llama_model_load_from_file(argv[2], params);
    require(model != NULL, "cannot load the model");

    if (tokenise) {
        print_tokens(llama_model_get_vocab(model), input, size);
    } else if (greedy) {
        print_greedy(model, input, size, atoi(argv[3]), atoi(argv[4]), atoi(argv[5]), argv[7], argv[8]);
    } else {
        print_logits(model, input, size / 4, atoi(argv[3]), atoi(argv[4]), atoi(argv[5]));
    }
    llama_model_free(model);
    require(fflush(stdout) == 0, "cannot write the output");
    return 0;
}
