/* The default classifier: a direct-mapped cache of the function's answers.
 *
 * It knows no format. A hit stays on the fast path, and visits the function only to be encoded or
 * decoded. Everything else, a failed hit included, is the function's to serve.
 */
#include "byway_classifier.h"

#define LINES (1 << 17)
/* The most chunks that a write forgets one by one. For longer ones the function withdraws all. */
#define MAX_SPAN 257
/* Answers are whole sectors, which leaves the low bits of an offset free for their flags. */
#define FLAGS 511ULL

struct line {
	__u64 offset_and_flags;
	__u32 tag;
	__u16 file;
	__u16 twin_file;
};

struct line lines[LINES] BYWAY_CACHE;
/* Apart, so that reads never fetch them. They count only where a line says so. */
__u64 twin_offsets[LINES];

BYWAY_INLINE __u64 first_chunk(struct byway_request *request)
{
	return request->offset >> request->chunk_shift;
}

BYWAY_INLINE __u64 last_chunk(struct byway_request *request)
{
	return (request->offset + request->len - 1) >> request->chunk_shift;
}

BYWAY_INLINE int ask(struct byway_request *request, enum byway_task task)
{
	request->task = task;
	return BYWAY_FUNCTION | BYWAY_HOOK;
}

/* A write that the function has seen, even one that failed, may have moved its chunks. */
BYWAY_INLINE void learn(struct byway_request *request)
{
	__u64 chunk = first_chunk(request);
	struct line *line = &lines[chunk % LINES];

	if (request->op != BYWAY_READ) {
		__u64 span = last_chunk(request) - chunk + 1;

		for (__u64 i = 0; i < span && i < MAX_SPAN; i++)
			lines[(chunk + i) % LINES].offset_and_flags = 0;
	}
	if (request->answer.flags & (BYWAY_IS_STORED | BYWAY_IS_ZEROS)) {
		line->offset_and_flags = request->answer.at[0].offset | request->answer.flags;
		line->tag = chunk / LINES;
		line->file = request->answer.at[0].file;
		line->twin_file = request->answer.at[1].file;
		twin_offsets[chunk % LINES] = request->answer.at[1].offset;
	}
}

BYWAY_INLINE int route(struct byway_request *request, enum byway_task on_miss, int encoded)
{
	__u64 chunk = first_chunk(request);
	__u64 within = request->offset - (chunk << request->chunk_shift);
	struct line *line = &lines[chunk % LINES];
	__u64 flags = line->offset_and_flags & FLAGS;

	if (last_chunk(request) != chunk)
		return ask(request, BYWAY_SERVE);
	if (!flags || line->tag != chunk / LINES)
		return ask(request, on_miss);

	request->to[0].offset = (line->offset_and_flags & ~FLAGS) + within;
	request->to[0].file = line->file;
	if (request->op == BYWAY_READ) {
		if (flags & BYWAY_IS_ZEROS)
			return BYWAY_ZEROS;
		if (flags & BYWAY_IS_CODED)
			return BYWAY_FAST | BYWAY_BUFFER | BYWAY_HOOK;
		return BYWAY_FAST | BYWAY_HOOK_ON_ERROR;
	}

	if (!(flags & BYWAY_IS_WRITABLE))
		return ask(request, BYWAY_SERVE);
	if (!(flags & BYWAY_IS_CODED) != !encoded)
		return ask(request, encoded ? BYWAY_SERVE : BYWAY_ENCODE);
	if (!(flags & BYWAY_IS_TWINNED))
		return BYWAY_FAST | BYWAY_HOOK_ON_ERROR;
	request->to[1].offset = twin_offsets[chunk % LINES] + within;
	request->to[1].file = line->twin_file;
	return BYWAY_FAST | BYWAY_TWIN | BYWAY_HOOK_ON_ERROR;
}

BYWAY_CLASSIFIER(cache, request)
{
	enum byway_task on_miss = BYWAY_SERVE;
	int encoded = 0;

	if (!request->finished) {
		/* Only the function knows what else a durable write depends on. */
		if (request->op > BYWAY_WRITE || request->fua)
			return ask(request, BYWAY_SERVE);
		on_miss = BYWAY_LOCATE;
	} else if (!(request->finished & BYWAY_FUNCTION)) {
		if (request->failed)
			return ask(request, BYWAY_SERVE);
		request->task = BYWAY_DECODE;
		return BYWAY_FUNCTION;
	} else if (request->task == BYWAY_ENCODE) {
		if (request->failed)
			return BYWAY_COMPLETE;
		/* The line is looked up again, since it may have been withdrawn meanwhile. */
		encoded = 1;
	} else {
		if (request->op != BYWAY_FLUSH)
			learn(request);
		if (!(request->answer.flags & BYWAY_UNSERVED))
			return BYWAY_COMPLETE;
	}
	return route(request, on_miss, encoded);
}
