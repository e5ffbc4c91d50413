/* Finds a row by its rowid in a table of an SQLite file, and returns its record.
 *
 * The input is a struct cursor, and the first read the range that it names. The result is as much
 * of the record as fits, and then another cursor. The caller passes that in again for the rest.
 *
 * The format is in https://www.sqlite.org/fileformat2.html, sections 1.6 and 1.7.
 */
#include "byway.h"

#define FILE_HEADER_BYTES 100
#define INTERIOR_TABLE_PAGE 5
#define LEAF_TABLE_PAGE 13
#define MAX_DEPTH 20 /* as in SQLite */
#define MAX_PAYLOAD 0x7fffffff
#define MAX_ROWID 0x7fffffffffffffffLL

enum { DAMAGED = 1 };

enum state {
	TREE,     /* the read is a page of the table's b-tree */
	PAYLOAD,  /* the read is bytes of the record */
	OVERFLOW, /* the read is the next overflow page's number, and then bytes of the record */
	FOUND,    /* the record is complete */
	MISSING,  /* there is no such row, nor any other below next_rowid */
	PAST_END, /* there is no such row, nor any above it */
};

struct cursor {
	long long rowid, next_rowid;
	__u64 offset; /* of the read */
	__u32 len;    /* of the read */
	__u32 state;
	__u32 page_bytes, usable_bytes;
	__u32 remaining;     /* the bytes of the record that are not yet in a result */
	__u32 in_page;       /* how many of those are in the current page */
	__u32 overflow_page; /* the page that follows it, or 0 */
	__u32 returned;      /* the bytes of the record in this result */
};

#define ROOM (BYWAY_RESULT_BYTES - sizeof(struct cursor))

BYWAY_INLINE __u64 min(__u64 a, __u64 b)
{
	return a < b ? a : b;
}

BYWAY_INLINE __u32 be16(const __u8 *at)
{
	return __builtin_bswap16(*(const __u16 *)at);
}

BYWAY_INLINE __u32 be32(const __u8 *at)
{
	return __builtin_bswap32(*(const __u32 *)at);
}

/* Reads a variable-length integer, and moves past it. */
BYWAY_INLINE __u64 varint(const __u8 **at)
{
	__u64 value = 0;

	for (int i = 0; i < 8; i++) {
		__u8 byte = *(*at)++;

		value = value << 7 | (byte & 0x7f);
		if (byte < 0x80)
			return value;
	}
	return value << 8 | *(*at)++;
}

BYWAY_INLINE __u64 page_offset(const struct cursor *cursor, __u32 page)
{
	return (__u64)(page - 1) * cursor->page_bytes;
}

BYWAY_INLINE int finish(struct byway_chain *chain, struct cursor *cursor, enum state state)
{
	cursor->state = state;
	return byway_done(chain, sizeof(*cursor));
}

/* Adds to the result what fits of the record's bytes in this page, which start at `from` in the
 * hop's data. Then asks for the next overflow page, or finishes. */
BYWAY_INLINE int copy_payload(struct byway_chain *chain, struct cursor *cursor, __u64 from)
{
	__u64 len = min(cursor->in_page, ROOM - cursor->returned);

	if (from + len > chain->data_len)
		return DAMAGED;
	byway_append(chain, chain->data + from, len);
	cursor->returned += len;
	cursor->remaining -= len;
	cursor->in_page -= len;
	if (!cursor->remaining)
		return finish(chain, cursor, FOUND);
	if (cursor->in_page) {
		cursor->offset += from + len;
		cursor->len = min(cursor->in_page, ROOM);
		return finish(chain, cursor, PAYLOAD);
	}
	if (cursor->overflow_page < 2)
		return DAMAGED;
	cursor->offset = page_offset(cursor, cursor->overflow_page);
	cursor->in_page = min(cursor->remaining, cursor->usable_bytes - 4);
	cursor->len = 4 + min(cursor->in_page, ROOM - cursor->returned);
	cursor->state = OVERFLOW;
	return byway_read(chain, cursor->offset, cursor->len);
}

/* The bytes of a payload that are in its leaf. The rest are in overflow pages. */
BYWAY_INLINE __u32 local_bytes(__u32 payload, __u32 usable)
{
	__u32 most = usable - 35;

	if (payload <= most)
		return payload;
	__u32 least = (usable - 12) * 32 / 255 - 23;
	__u32 filling = least + (payload - least) % (usable - 4);

	return filling <= most ? filling : least;
}

/* The first cell whose rowid is at least `rowid`, with that rowid in *found, or else null. */
BYWAY_INLINE const __u8 *search(const __u8 *page, const __u8 *header, int is_leaf, long long rowid,
				long long *found)
{
	const __u8 *pointers = header + (is_leaf ? 8 : 12), *first = 0;

	for (__u64 low = 0, high = be16(header + 3); low < high;) {
		__u64 middle = (low + high) / 2;
		const __u8 *cell = page + be16(pointers + 2 * middle), *at = cell;

		if (is_leaf)
			varint(&at); /* the payload's size */
		else
			at += 4; /* the child */
		long long key = varint(&at);

		if (key < rowid) {
			low = middle + 1;
		} else {
			high = middle;
			first = cell;
			*found = key;
		}
	}
	return first;
}

BYWAY_INLINE int visit_page(struct byway_chain *chain, struct cursor *cursor)
{
	const __u8 *page = chain->data, *cell;
	const __u8 *header = cursor->offset ? page : page + FILE_HEADER_BYTES;
	long long key = 0;

	if (chain->hop == 0)
		cursor->next_rowid = cursor->rowid; /* no higher one is known */
	if (header[0] == INTERIOR_TABLE_PAGE) {
		cell = search(page, header, 0, cursor->rowid, &key);
		__u32 child = be32(cell ? cell : header + 8);

		if (child < 2 || chain->hop == MAX_DEPTH)
			return DAMAGED;
		if (cell && key < MAX_ROWID)
			cursor->next_rowid = key + 1;
		cursor->offset = page_offset(cursor, child);
		return byway_read(chain, cursor->offset, cursor->len);
	}
	if (header[0] != LEAF_TABLE_PAGE)
		return DAMAGED;
	cell = search(page, header, 1, cursor->rowid, &key);
	if (!cell || key != cursor->rowid) {
		if (cell)
			cursor->next_rowid = key;
		return finish(chain, cursor, cursor->next_rowid > cursor->rowid ? MISSING : PAST_END);
	}
	__u64 payload = varint(&cell);

	varint(&cell); /* the rowid */
	if (payload > MAX_PAYLOAD)
		return DAMAGED;
	cursor->remaining = payload;
	cursor->in_page = local_bytes(payload, cursor->usable_bytes);
	int overflows = cursor->in_page < payload;

	if (cell - page + cursor->in_page + 4 * overflows > cursor->usable_bytes)
		return DAMAGED;
	cursor->overflow_page = overflows ? be32(cell + cursor->in_page) : 0;
	return copy_payload(chain, cursor, cell - page);
}

BYWAY_CHAIN(sqlite_row, chain)
{
	struct cursor *cursor = (void *)chain->scratch;

	if (chain->data_len != cursor->len)
		return DAMAGED;
	if (chain->hop == 0)
		cursor->returned = 0;
	if (cursor->state == TREE)
		return visit_page(chain, cursor);
	if (cursor->state == PAYLOAD)
		return copy_payload(chain, cursor, 0);
	cursor->overflow_page = be32(chain->data);
	return copy_payload(chain, cursor, 4);
}
