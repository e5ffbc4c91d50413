// SPDX-License-Identifier: MIT
//
// The kernel's half of src/guard, which explains the protocol. It needs no headers: the loader fits
// the few structures below to the running kernel, so one object serves every architecture.

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define RELOCATED __attribute__((preserve_access_index))
#define FIELD_EXISTS(field) __builtin_preserve_field_info(field, 2)

typedef unsigned int u32;
typedef unsigned long long u64;

#define ETXTBSY 26
#define ATTR_SIZE 8
#define FMODE_READ 1
#define FMODE_WRITE 2
#define MAY_WRITE 2
#define FIDEDUPERANGE 0xc0189436
// Type and number alone, since the size differs for 32-bit callers.
#define EXT4_IOC_MOVE_EXT 0x660f
#define XFS_IOC_SWAPEXT 0x586d
#define BPF_F_NO_PREALLOC 1
#define BPF_MAP_TYPE_HASH 1
#define BPF_MAP_TYPE_ARRAY 2
#define DEDUPE_BUCKETS 1024

struct seq_file;
struct task_struct;
struct super_block { u32 s_dev; } RELOCATED;
struct inode { struct super_block *i_sb; unsigned long i_ino; } RELOCATED;
struct dentry { struct inode *d_inode; } RELOCATED;
struct iattr { u32 ia_valid; } RELOCATED;
struct file { u32 f_mode; struct inode *f_inode; } RELOCATED;
struct bpf_iter_meta { struct seq_file *seq; } RELOCATED;
struct bpf_iter__task { struct bpf_iter_meta *meta; struct task_struct *task; } RELOCATED;
struct pt_regs___x86 { unsigned long cx, si; } RELOCATED;
struct pt_regs___arm64 { u64 regs[31]; } RELOCATED;

static void *(*const map_lookup_elem)(void *, const void *) = (void *)1;
static long (*const map_delete_elem)(void *, const void *) = (void *)3;
static u64 (*const get_current_pid_tgid)(void) = (void *)14;
static long (*const seq_write)(struct seq_file *, const void *, int) = (void *)127;
static void *(*const task_pt_regs)(struct task_struct *) = (void *)175;

struct inode_id {
	u64 device;
	u64 number;
};

// The files whose blocks the device uses. A value is the address of the daemon's `struct file`.
struct {
	int (*type)[BPF_MAP_TYPE_HASH];
	int (*map_flags)[BPF_F_NO_PREALLOC];
	int (*max_entries)[1 << 18];
	struct inode_id *key;
	u64 *value;
} protected SEC(".maps");

// How many changes have been tried through descriptors of access mode 3, by inode number.
struct {
	int (*type)[BPF_MAP_TYPE_ARRAY];
	int (*max_entries)[DEDUPE_BUCKETS];
	u32 *key;
	u64 *value;
} dedupes SEC(".maps");

// The daemon's process id, or 0 once it has died.
volatile u64 daemon;

INLINE int is_daemon(void)
{
	return daemon && get_current_pid_tgid() >> 32 == daemon;
}

INLINE struct inode_id id_of(struct inode *inode)
{
	return (struct inode_id){ inode->i_sb->s_dev, inode->i_ino };
}

INLINE u64 *protection(struct inode *inode)
{
	// The verifier takes a dentry's inode to be possibly null.
	if (!inode)
		return 0;
	struct inode_id id = id_of(inode);
	return map_lookup_elem(&protected, &id);
}

INLINE int refuse_if_protected(struct inode *inode)
{
	return protection(inode) ? -ETXTBSY : 0;
}

// A program for a security hook. The daemon attaches it as an LSM program, or else by fmod_ret to
// the function `security_NAME`, whose arguments start the same.
#define HOOK(name) SEC("lsm/" #name) int name(u64 *arguments)

// Arguments: an idmap, the dentry and its new attributes. Before Linux 6.9 the LSM hook lacks the
// first, so the verifier refuses that program, and the daemon attaches by fmod_ret.
HOOK(inode_setattr)
{
	struct dentry *dentry = (struct dentry *)arguments[1];
	struct iattr *attributes = (struct iattr *)arguments[2];

	if (!(attributes->ia_valid & ATTR_SIZE) || is_daemon())
		return 0;
	return refuse_if_protected(dentry->d_inode);
}

// Arguments: the file, and the access that is asked for.
HOOK(file_permission)
{
	struct file *file = (struct file *)arguments[0];

	// Beside the lease no other description reads or writes, and only a dead daemon's expires.
	if (file->f_mode & (FMODE_READ | FMODE_WRITE))
		return daemon ? 0 : refuse_if_protected(file->f_inode);
	if (!(arguments[1] & MAY_WRITE))
		return 0;

	u32 bucket = file->f_inode->i_ino % DEDUPE_BUCKETS;
	u64 *count = map_lookup_elem(&dedupes, &bucket);
	// With its result used, this is a full barrier: the partner of the fence in
	// `Guard::await_earlier_calls`. Either this call sees the file protected, or the daemon sees
	// the new count.
	volatile u64 before __attribute__((unused)) = count ? __sync_fetch_and_add(count, 1) : 0;
	return refuse_if_protected(file->f_inode);
}

// The first argument is the file, or null. On XFS with reflink a store to a mapping can move blocks.
HOOK(mmap_file)
{
	struct file *file = (struct file *)arguments[0];

	return daemon || !file ? 0 : refuse_if_protected(file->f_inode);
}

// Arguments: the file, and the command.
INLINE int check_ioctl(u64 *arguments)
{
	struct file *file = (struct file *)arguments[0];
	u32 command = arguments[1] & 0xffff;

	// These swap blocks with a second file, which no hook is shown.
	if (!daemon && (command == EXT4_IOC_MOVE_EXT || command == XFS_IOC_SWAPEXT))
		return -ETXTBSY;
	// The daemon's first ioctl on a protected file says which description holds the lease.
	u64 *description = is_daemon() ? protection(file->f_inode) : 0;
	if (description && !*description)
		*description = (u64)file;
	return 0;
}

HOOK(file_ioctl)
{
	return check_ioctl(arguments);
}

HOOK(file_ioctl_compat)
{
	return check_ioctl(arguments);
}

// Runs as a thread exits, before its descriptors close. The main thread ends only with the daemon.
SEC("raw_tp/sched_process_exit")
int on_exit(void *context)
{
	if ((u32)get_current_pid_tgid() == daemon)
		daemon = 0;
	return 0;
}

// Runs at a description's last close, before its lease goes. The rings put off that close of a
// dead daemon's description until its writes have landed.
SEC("fentry/locks_remove_file")
int on_last_close(u64 *arguments)
{
	struct file *file = (struct file *)arguments[0];

	if (daemon)
		return 0;
	struct inode_id id = id_of(file->f_inode);
	u64 *description = map_lookup_elem(&protected, &id);
	if (description && (!*description || *description == (u64)file))
		map_delete_elem(&protected, &id);
	return 0;
}

INLINE int may_be_deduplicating(struct task_struct *task)
{
	struct pt_regs___x86 *x86 = task_pt_regs(task);
	struct pt_regs___arm64 *arm64 = (void *)x86;

	// A 32-bit program passes the second argument in ecx.
	if (FIELD_EXISTS(x86->si))
		return (u32)x86->si == FIDEDUPERANGE || (u32)x86->cx == FIDEDUPERANGE;
	if (FIELD_EXISTS(arm64->regs))
		return (u32)arm64->regs[1] == FIDEDUPERANGE;
	return 1;
}

// Writes a byte for each thread whose current system call may be ioctl(_, FIDEDUPERANGE).
SEC("iter/task")
int find_dedupes(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;
	char found = 1;

	if (task && may_be_deduplicating(task))
		seq_write(context->meta->seq, &found, 1);
	return 0;
}

// Lets a test tell whether the committed object is current.
const char stamp[] SEC("stamps") = "source " SOURCE_CRC " by " __VERSION__;

// The kernel takes only GPL-compatible LSM and tracing programs.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
