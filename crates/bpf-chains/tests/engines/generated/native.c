/* Runs test.c as a native program: the file on standard input, the result on standard output. */
#include "byway.h"
#include "test.c"
#include <stdio.h>

int main(void)
{
	if (!fread(byway_context.data, 512, 1, stdin))
		return 1;
	for (; !byway_context.done; byway_context.hop++)
		if (generated(0))
			return 1;
	return !fwrite(byway_context.scratch, byway_context.result_len, 1, stdout);
}
