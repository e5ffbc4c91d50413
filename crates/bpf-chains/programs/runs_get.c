/* Looks a key up in every sorted run of a file at once. The newest run that has it wins.
 *
 * Input: the key. First read: the manifest. Result: the value and one more byte, or nothing.
 */
#include "byway.h"

#define MAGIC 0x534e555259415742ULL /* "BWAYRUNS" */
#define VERSION 1
#define BLOCK_BYTES 4096
#define ENTRIES 255
#define DELETED (~0ULL)
#define DAMAGED 1

struct manifest {
	__u64 magic;
	__u32 version, runs;
	struct {
		__u64 root, first_key, last_key;
	} run[BYWAY_MAX_READS]; /* oldest first */
};

/* In an index block, `at` is a child's offset. In a data block, which has level 0, it is the
 * value's length shifted left by 32 and its 8-byte aligned position in the block,
 * or DELETED. */
struct block {
	__u64 level, count;
	struct {
		__u64 key, at;
	} entry[ENTRIES];
};

/* The key and the reads in progress are globals, which leaves scratch to the value. */
static __u64 key, offset[BYWAY_MAX_READS];
static __u32 result_len;

extern struct byway_chain byway_context;

enum { UNDECIDED, INVALID, DECIDED };

/* Not static, so that the kernel verifies it once and not once for each run. */
__attribute__((noinline)) int visit(__u64 read)
{
	struct byway_chain *chain = &byway_context;
	const struct block *block = (void *)(chain->data + (read %= BYWAY_MAX_READS) * BLOCK_BYTES);
	__u64 slot = 0;

	if (chain->got[read] != BLOCK_BYTES || block->count - 1 >= ENTRIES)
		return INVALID;
	for (__u64 step = 128; step; step /= 2)
		if (slot + step < block->count && slot + step < ENTRIES &&
		    block->entry[slot + step].key <= key)
			slot += step;
	__u64 at = block->entry[slot].at, len = at >> 32;

	if (block->level) {
		/* Children are written before their parents, so there is no cycle. */
		if (at >= offset[read] || at < BLOCK_BYTES)
			return INVALID;
		offset[chain->next_count % BYWAY_MAX_READS] = at;
		byway_read(chain, at, BLOCK_BYTES);
		return UNDECIDED;
	}
	if (block->entry[slot].key != key)
		return UNDECIDED;
	result_len = 0;
	if (at == DELETED)
		return DECIDED;
	if (len > BLOCK_BYTES / 2 || (__u32)at + len > BLOCK_BYTES || at % 8)
		return INVALID;
	for (__u64 i = 0; i < len; i += 8)
		*(__u64 *)(chain->scratch + i) =
			((const __u64 *)block)[((__u32)at + i) % BLOCK_BYTES / 8];
	chain->scratch[len] = 1;
	result_len = 1 + len;
	return DECIDED;
}

BYWAY_CHAIN(runs_get, chain)
{
	const struct manifest *manifest = (void *)chain->data;

	if (chain->hop == 0) {
		if (chain->data_len != sizeof(*manifest) || manifest->magic != MAGIC ||
		    manifest->version != VERSION || manifest->runs > BYWAY_MAX_READS)
			return DAMAGED;
		key = *(__u64 *)chain->scratch;
		for (int run = BYWAY_MAX_READS - 1; run >= 0; run--) {
			if (run >= manifest->runs || key < manifest->run[run].first_key ||
			    key > manifest->run[run].last_key)
				continue;
			if (manifest->run[run].root >> 62)
				return DAMAGED;
			offset[chain->next_count % BYWAY_MAX_READS] = manifest->run[run].root;
			byway_read(chain, manifest->run[run].root, BLOCK_BYTES);
		}
	} else {
		/* Newest first. A hit ends the older searches, but a newer one can still replace it. */
		for (__u64 read = 0; read < chain->count && read < BYWAY_MAX_READS; read++) {
			int outcome = visit(read);

			if (outcome == INVALID)
				return DAMAGED;
			if (outcome == DECIDED)
				break;
		}
	}
	return chain->next_count ? 0 : byway_done(chain, result_len);
}
