/* Input: a key. Result: its value, or nothing. */
#include "btree.h"

BYWAY_CHAIN(kv_get, chain)
{
	struct cursor *cursor = (void *)chain->scratch;

	if (cursor->offset == POINTER) {
		if (chain->data_len != VALUE_BYTES)
			return DAMAGED;
		*(struct value *)chain->scratch = *(const struct value *)chain->data;
		return byway_done(chain, VALUE_BYTES);
	}
	if (chain->data_len != sizeof(struct node) || search(chain, (void *)chain->data, cursor))
		return DAMAGED;
	return cursor->offset ? 0 : byway_done(chain, 0);
}
