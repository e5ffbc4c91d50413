// SPDX-License-Identifier: MIT
//
// The kernel's half of src/guard, which explains the protocol. It needs no headers: libbpf fits
// the few structures below to the running kernel when it loads the program.

#define SEC(name) __attribute__((section(name), used))
#define RELOCATED __attribute__((preserve_access_index))

#define ENOMEM 12
#define ETXTBSY 26
#define FIDEDUPERANGE 0xc0189436
#define FMODE_READ 1
#define FMODE_WRITE 2
#define MAY_WRITE 2
#define BPF_F_NO_PREALLOC 1
#define BPF_LOCAL_STORAGE_GET_F_CREATE 1
#define BPF_MAP_TYPE_INODE_STORAGE 28

struct inode;
struct seq_file;
struct task_struct;
struct file { unsigned int f_mode; struct inode *f_inode; } RELOCATED;
struct bpf_iter_meta { struct seq_file *seq; } RELOCATED;
struct bpf_iter__task { struct bpf_iter_meta *meta; struct task_struct *task; } RELOCATED;
struct pt_regs___x86 { unsigned long cx, si; } RELOCATED;
struct pt_regs___arm64 { unsigned long long regs[31]; } RELOCATED;

static void *(*const inode_storage_get)(void *, struct inode *, void *, long) = (void *)145;
static long (*const seq_write)(struct seq_file *, const void *, int) = (void *)127;
static void *(*const task_pt_regs)(struct task_struct *) = (void *)175;

// A set of inodes. An entry goes when its inode leaves memory.
struct inode_set {
	int (*type)[BPF_MAP_TYPE_INODE_STORAGE];
	int (*map_flags)[BPF_F_NO_PREALLOC];
	int *key;
	unsigned long long *value;
};

// Files whose blocks the device uses.
struct inode_set published SEC(".maps");
// Files that a change has been tried on, through a descriptor that no lease notices.
struct inode_set touched SEC(".maps");

// Arguments: the file, the access that is asked for, and the verdict so far.
SEC("lsm/file_permission")
int byway_guard(unsigned long long *arguments)
{
	struct file *file = (struct file *)arguments[0];
	int verdict = arguments[2];

	// A description that reads or writes cannot exist beside the lease, so it needs no guard.
	if (verdict || file->f_mode & (FMODE_READ | FMODE_WRITE) || !(arguments[1] & MAY_WRITE))
		return verdict;

	struct inode *inode = file->f_inode;
	unsigned long long *tries =
		inode_storage_get(&touched, inode, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (!tries)
		return -ENOMEM;
	// A full barrier, the partner of the fence in `Guard::protect`: either this call sees the
	// file published, or the daemon sees it touched.
	__atomic_exchange_n(tries, 1, __ATOMIC_SEQ_CST);
	return inode_storage_get(&published, inode, 0, 0) ? -ETXTBSY : 0;
}

// Arguments: the file, and the verdict so far.
SEC("lsm/file_truncate")
int byway_truncate(unsigned long long *arguments)
{
	struct file *file = (struct file *)arguments[0];
	int verdict = arguments[1];

	if (verdict || file->f_mode & (FMODE_READ | FMODE_WRITE))
		return verdict;
	return inode_storage_get(&published, file->f_inode, 0, 0) ? -ETXTBSY : 0;
}

// Writes a byte for each thread whose current system call may be ioctl(_, FIDEDUPERANGE).
SEC("iter/task")
int byway_dedupers(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;
	char found = 1;

	if (!task)
		return 0;
#if defined(TARGET_x86_64)
	struct pt_regs___x86 *registers = task_pt_regs(task);
	// A 32-bit program passes the second argument in ecx.
	if ((unsigned int)registers->si != FIDEDUPERANGE &&
	    (unsigned int)registers->cx != FIDEDUPERANGE)
		return 0;
#elif defined(TARGET_aarch64)
	struct pt_regs___arm64 *registers = task_pt_regs(task);
	if ((unsigned int)registers->regs[1] != FIDEDUPERANGE)
		return 0;
#else
#error "the guard supports x86-64 and AArch64"
#endif
	seq_write(context->meta->seq, &found, 1);
	return 0;
}

// The kernel takes only GPL-compatible LSM programs.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
