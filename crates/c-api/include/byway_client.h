/* Byway's client library: read and write ext4 and XFS files with no system call per I/O.
 * Link with -lbyway_client.
 *
 * A function that can fail returns a negative errno, the one that the system call would give, and
 * leaves its out parameter alone. A null handle gives -EINVAL. With no daemon, or outside the
 * folders that it serves, everything works through ordinary system calls.
 *
 * Runtimes and files may be shared between threads; a queue is for one thread at a time. Handles
 * may be freed in any order.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef BYWAY_CLIENT_H
#define BYWAY_CLIENT_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A flag for byway_open: take the direct route at once, and not only when it pays. */
#define BYWAY_PREFER_DIRECT (1 << 30)

typedef struct byway_runtime byway_runtime;
typedef struct byway_file byway_file;
typedef struct byway_queue byway_queue;

/* Connects to the daemon at `socket`. With NULL it tries $BYWAY_SOCKET or the default socket, and
 * succeeds even if no daemon is there. */
int byway_runtime_new(const char *socket, byway_runtime **out);
void byway_runtime_free(byway_runtime *runtime);

/* As open(2), always with O_CLOEXEC. */
int byway_open(const byway_runtime *runtime, const char *path, int flags, mode_t mode,
	       byway_file **out);
void byway_close(byway_file *file);

/* As the system calls of the same names. Any offset, length and buffer will do. */
ssize_t byway_pread(const byway_file *file, void *buffer, size_t len, uint64_t offset);
ssize_t byway_pwrite(const byway_file *file, const void *buffer, size_t len, uint64_t offset);
ssize_t byway_read(const byway_file *file, void *buffer, size_t len);
ssize_t byway_write(const byway_file *file, const void *buffer, size_t len);
int64_t byway_lseek(const byway_file *file, int64_t offset, int whence);
int byway_ftruncate(const byway_file *file, uint64_t size);
int byway_fallocate(const byway_file *file, int mode, uint64_t offset, uint64_t len);
int byway_fsync(const byway_file *file);
int byway_fdatasync(const byway_file *file);

/* As flock(2), with LOCK_SH, LOCK_EX or LOCK_UN, and perhaps LOCK_NB. */
int byway_flock(const byway_file *file, int operation);

/* Open file description locks, as fcntl(2) has them. `type` is F_RDLCK, F_WRLCK or F_UNLCK, and a
 * `len` of 0 has no end. Neither kind of lock keeps a file from being direct. */
struct byway_range_lock {
	int type;
	uint64_t start;
	uint64_t len;
};

/* F_OFD_SETLK, which gives -EAGAIN for a conflict; F_OFD_SETLKW; and F_OFD_GETLK, which replaces
 * `lock` by one that conflicts with it, or else sets its type to F_UNLCK. */
int byway_setlk(const byway_file *file, const struct byway_range_lock *lock);
int byway_setlkw(const byway_file *file, const struct byway_range_lock *lock);
int byway_getlk(const byway_file *file, struct byway_range_lock *lock);

/* The file's size in bytes. */
int64_t byway_size(const byway_file *file);
/* Grows the file to `size` with written zeros, so that a log's writes and syncs stay direct. */
int byway_preallocate_written(const byway_file *file, uint64_t size);
/* 1 if the file is on the direct route, 0 if not. Unless `len` is 0, `text` gets the route and its
 * reason as a string, cut to fit. */
int byway_route(const byway_file *file, char *text, size_t len);

/* A queue has `depth` slots, numbered from 0, each with a buffer that the device reads and writes
 * in place. Operations run in any order, so a sync covers only writes that have completed. */
int byway_queue_new(const byway_runtime *runtime, size_t depth, size_t buffer_len,
		    byway_queue **out);
/* Waits for what is in flight first. */
void byway_queue_free(byway_queue *queue);

/* A free slot's buffer, or NULL if there is no such slot or it is in flight. Ask again after each
 * operation on the slot. */
void *byway_queue_buffer(byway_queue *queue, size_t slot);

/* These start an operation on a free slot. Its own error comes in its completion. */
int byway_queue_read(byway_queue *queue, size_t slot, const byway_file *file, size_t len,
		     uint64_t offset);
int byway_queue_write(byway_queue *queue, size_t slot, const byway_file *file, size_t len,
		      uint64_t offset);
int byway_queue_fdatasync(byway_queue *queue, size_t slot, const byway_file *file);
/* A sync that runs once the writes in the `count` slots of `after` have ended. If one of them
 * fails or is short, its result is -ECANCELED. */
int byway_queue_fdatasync_after(byway_queue *queue, size_t slot, const byway_file *file,
				const size_t *after, size_t count);
/* Shows the device what has been started. A poll or a wait that finds nothing does this too. */
int byway_queue_submit(byway_queue *queue);

struct byway_completion {
	size_t slot;    /* free again */
	ssize_t result; /* the bytes read or written, or a negative errno */
};

/* 1 with a completion in `out`; 0 if none is ready. */
int byway_queue_poll(byway_queue *queue, struct byway_completion *out);
/* 1 with a completion in `out`; 0 if nothing is in flight. */
int byway_queue_wait(byway_queue *queue, struct byway_completion *out);
/* The same, and 0 too if none comes in time. */
int byway_queue_wait_timeout(byway_queue *queue, struct byway_completion *out,
			     uint64_t nanoseconds);
/* A descriptor for poll or epoll, which the queue owns. Before each wait on it, call
 * byway_queue_poll until that gives 0, and submit whatever is started after that. */
int byway_queue_fd(byway_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
