/* Calls every function of the header, rightly and wrongly. Usage: contract NEW-FILE */
#include <assert.h>
#include <byway_client.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	byway_runtime *runtime = NULL;
	byway_file *file = NULL, *reader;
	byway_queue *queue;
	struct byway_completion done;
	struct byway_range_lock lock = { F_WRLCK, 10, 5 }, all = { F_RDLCK, 0, 0 };
	struct pollfd ready = { .events = POLLIN };
	size_t first = 0;
	char text[8];

	assert(argc == 2);
	assert(byway_runtime_new(argv[1], &runtime) == -ENOENT && !runtime);
	assert(byway_runtime_new(NULL, &runtime) == 0);
	assert(byway_open(runtime, argv[1], O_RDONLY, 0, &file) == -ENOENT && !file);
	assert(byway_open(runtime, NULL, O_RDONLY, 0, &file) == -EINVAL);
	assert(byway_open(runtime, argv[1], O_RDWR | O_CREAT | O_APPEND, 0600, &file) == 0);
	assert(byway_open(runtime, argv[1], O_RDONLY, 0, &reader) == 0);

	assert(byway_write(file, "abc", 3) == 3 && byway_pwrite(file, "def", 3, 0) == 3);
	assert(byway_lseek(reader, -4, SEEK_END) == 2 && byway_lseek(reader, -1, SEEK_SET) == -EINVAL);
	assert(byway_read(reader, text, 8) == 4 && memcmp(text, "cdef", 4) == 0);
	assert(byway_pwrite(reader, "x", 1, 0) == -EBADF && byway_pread(NULL, text, 1, 0) == -EINVAL);
	assert(byway_pread(file, NULL, 1, 0) == -EFAULT && byway_pread(file, NULL, 0, 0) == 0);
	assert(byway_fallocate(file, 0, 0, 100) == 0 && byway_size(file) == 100);
	assert(byway_ftruncate(file, 5) == 0 && byway_fsync(file) == 0);
	assert(byway_route(file, text, 3) == byway_route(file, NULL, 0) && strlen(text) == 2);

	assert(byway_flock(file, LOCK_EX) == 0 && byway_flock(reader, LOCK_SH | LOCK_NB) == -EAGAIN);
	assert(byway_flock(file, LOCK_UN) == 0 && byway_flock(reader, LOCK_EX | LOCK_NB) == 0);
	assert(byway_flock(file, LOCK_SH | LOCK_EX) == -EINVAL && byway_setlk(file, NULL) == -EINVAL);
	assert(byway_setlkw(file, &lock) == 0 && byway_setlk(reader, &all) == -EAGAIN);
	assert(byway_getlk(reader, &all) == 0 && all.type == F_WRLCK && all.start == 10 && all.len == 5);
	assert(byway_setlk(reader, &lock) == -EBADF);
	lock.type = F_UNLCK;
	assert(byway_getlk(file, &lock) == -EINVAL && byway_setlk(file, &lock) == 0);
	assert(byway_getlk(reader, &all) == 0 && all.type == F_UNLCK);
	lock.len = INT64_MAX;
	assert(byway_setlk(file, &lock) == -EOVERFLOW);

	assert(byway_queue_new(runtime, 0, 512, &queue) == -EINVAL);
	assert(byway_queue_new(runtime, 2, 512, &queue) == 0);
	assert(byway_queue_read(queue, 2, file, 1, 0) == -EINVAL && !byway_queue_buffer(queue, 2));
	assert(byway_queue_read(queue, 1, reader, 512, 0) == 0 && !byway_queue_buffer(queue, 1));
	byway_close(reader);
	byway_runtime_free(runtime);
	assert(byway_queue_submit(queue) == 0);
	while (byway_queue_poll(queue, &done) == 0)
		;
	assert(done.slot == 1 && done.result == 5);
	assert(memcmp(byway_queue_buffer(queue, 1), "abcde", 5) == 0);
	assert(byway_queue_fdatasync(queue, 0, file) == 0);
	assert(byway_queue_wait(queue, &done) == 1 && done.result == 0);
	assert(byway_queue_wait(queue, &done) == 0 && byway_queue_wait_timeout(queue, &done, 9) == 0);

	assert((ready.fd = byway_queue_fd(queue)) >= 0 && byway_queue_fd(NULL) == -EINVAL);
	assert(byway_queue_fdatasync_after(queue, 0, file, &first, 1) == -EINVAL);
	assert(byway_queue_fdatasync_after(queue, 1, file, NULL, 1) == -EINVAL);
	assert(byway_queue_write(queue, 0, file, 5, 0) == 0);
	assert(byway_queue_fdatasync_after(queue, 1, file, &first, 1) == 0);
	while (byway_queue_poll(queue, &done) == 0)
		assert(poll(&ready, 1, 60000) == 1);
	assert(done.slot == 0 && done.result == 5);
	assert(byway_queue_wait_timeout(queue, &done, UINT64_MAX) == 1 && done.result == 0);

	byway_queue_free(queue);
	byway_close(file);
	byway_close(NULL);
	return 0;
}
