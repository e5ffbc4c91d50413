/* What every generated program starts with. */
typedef __u8 u8;
typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;

struct bits { u32 a : 3; s32 b : 11; u64 c : 37; s8 d; };
struct __attribute__((packed)) packed { u8 a; u64 b; s16 c; s32 d; };
struct plain { s8 a; u64 b; u16 c; s32 d; };
union overlay { u64 a; s32 b; u16 c; s8 d; };
struct node { struct node *next; const char *name; u32 value; };

extern struct byway_chain byway_context;
#define DATA byway_context.data
#define SCRATCH byway_context.scratch

static u64 hash;
#define MIX(value) (hash = (hash ^ hash >> 29 ^ (u64)(value)) * 0x100000001b3ULL)

static void mix_bytes(const void *bytes, u64 len)
{
	for (const u8 *byte = bytes; len--;)
		MIX(*byte++);
}
