/* Writes numbered records to a new file through a queue, and reads each back.
 *
 *     cc records.c -lbyway_client -o records && ./records FILE
 */
#include <byway_client.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RECORDS = 1000, RECORD_LEN = 512, DEPTH = 8 };

static ssize_t check(ssize_t result, const char *what)
{
	if (result < 0) {
		fprintf(stderr, "%s: %s\n", what, strerror((int)-result));
		exit(1);
	}
	return result;
}

static void start_write(byway_queue *queue, size_t slot, byway_file *file, int number)
{
	snprintf(byway_queue_buffer(queue, slot), RECORD_LEN, "record %d", number);
	check(byway_queue_write(queue, slot, file, RECORD_LEN, number * RECORD_LEN), "write");
}

int main(int argc, char **argv)
{
	byway_runtime *runtime;
	byway_file *file;
	byway_queue *queue;
	struct byway_completion done;
	char record[RECORD_LEN], expected[32], route[200];
	int next;

	if (argc != 2) {
		fprintf(stderr, "usage: %s NEW-FILE\n", argv[0]);
		return 2;
	}
	check(byway_runtime_new(NULL, &runtime), "connect");
	check(byway_open(runtime, argv[1], O_RDWR | O_CREAT | O_EXCL | BYWAY_PREFER_DIRECT, 0644, &file),
	      argv[1]);
	check(byway_preallocate_written(file, RECORDS * RECORD_LEN), "preallocate");

	check(byway_queue_new(runtime, DEPTH, RECORD_LEN, &queue), "queue");
	for (next = 0; next < DEPTH; next++)
		start_write(queue, next, file, next);
	while (check(byway_queue_wait(queue, &done), "wait")) {
		check(done.result, "write");
		if (next < RECORDS)
			start_write(queue, done.slot, file, next++);
	}
	check(byway_fdatasync(file), "sync");

	for (int number = 0; number < RECORDS; number++) {
		check(byway_pread(file, record, RECORD_LEN, number * RECORD_LEN), "read");
		snprintf(expected, sizeof(expected), "record %d", number);
		if (strcmp(record, expected) != 0) {
			fprintf(stderr, "record %d is wrong\n", number);
			return 1;
		}
	}
	check(byway_route(file, route, sizeof(route)), "route");
	printf("%d records verified, route: %s\n", RECORDS, route);

	byway_queue_free(queue);
	byway_close(file);
	byway_runtime_free(runtime);
	return 0;
}
