/* Input: up to 16 keys. Result: a mask of those found, then 16 values. One read per key and hop. */
#include "btree.h"

struct state {
	union {
		__u64 key[BYWAY_MAX_READS];
		struct {
			__u64 found;
			struct value value[BYWAY_MAX_READS];
		} result;
	};
	struct cursor cursor[BYWAY_MAX_READS];
	__u64 at; /* where the next key's read is in the data */
};

extern struct byway_chain byway_context;

/* Not static, so that the kernel verifies it once and not once for each key. */
__attribute__((noinline)) int advance(__u64 index)
{
	struct byway_chain *chain = &byway_context;
	struct state *state = (void *)chain->scratch;
	struct cursor *cursor = &state->cursor[index = masked(index, BYWAY_MAX_READS - 1)];
	const void *data = chain->data + masked(state->at, 0x1fff);

	if (chain->hop == 0) {
		if (index >= chain->input_len / 8)
			return 0;
		cursor->key = state->key[index];
	} else if (cursor->offset == 0) {
		return 0;
	} else if (cursor->offset == POINTER) {
		state->result.value[index] = *(const struct value *)data;
		state->result.found |= 1ULL << index;
		state->at += VALUE_BYTES;
		cursor->offset = 0;
		return 0;
	} else {
		state->at += sizeof(struct node);
	}
	return search(chain, data, cursor);
}

BYWAY_CHAIN(kv_multi_get, chain)
{
	struct state *state = (void *)chain->scratch;

	state->at = 0;
	for (__u64 index = 0; index < BYWAY_MAX_READS; index++)
		if (advance(index))
			return DAMAGED;
	if (chain->hop == 0) {
		state->result.found = 0;
		state->at = sizeof(struct node); /* all keys shared the root */
	}
	if (chain->data_len != state->at)
		return DAMAGED;
	return chain->next_count ? 0 : byway_done(chain, sizeof(state->result));
}
