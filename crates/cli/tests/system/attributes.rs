//! Files and volumes whose extents look plain but are not, and rules that bind users but not root.

mod writers;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::mount::{MountFlags, mount_remount};

use byway::{Cause, Route};

use crate::support::*;

tests![
    inline_data_takes_the_kernel_route,
    encrypted_files_take_the_kernel_route,
    verity_files_take_the_kernel_route,
    journalled_data_takes_the_kernel_route,
    a_journalled_file_takes_the_kernel_route,
    dax_files_take_the_kernel_route,
    realtime_files_take_the_kernel_route,
    btrfs_takes_the_kernel_route,
    overlayfs_takes_the_kernel_route,
    a_write_drops_setuid(before_the_open),
    a_write_drops_setuid(while_direct),
    a_write_drops_file_capabilities(before_the_open),
    a_write_drops_file_capabilities(while_direct),
    an_immutable_file_refuses_writes,
    an_append_only_file_takes_only_appends,
    a_read_only_mount_refuses_writes,
    a_remount_with_sync_is_noticed(ext4),
    a_remount_with_sync_is_noticed(xfs),
    reads_are_direct_whether_or_not_the_device_takes_writes,
    reserved_blocks_are_not_the_clients,
    quotas_bind_the_client,
    a_file_size_limit_binds_the_client,
];

const USER: u32 = 1001;
const WRITE: Op = Op::WriteAt { offset: 0, fill: Fill { seed: 1, len: 4096 } };

/// The file works, on the kernel route, because of `cause`.
fn is_unsupported(rt: &byway::Runtime, path: &Path, cause: Cause) -> Result<()> {
    let mut model = fs::read(path)?;
    let file = rt.options().read(true).write(true).open(path)?;
    let route = file.route();
    ensure!(route == Route::Kernel(cause.into()), "{route}");
    same(&contents(&file)?, &model)?;
    file.write_all_at(b"changed", 3)?;
    patch(&mut model, 3, b"changed");
    same(&contents(&file)?, &model)?;
    same(&stored(path)?, &model)
}

fn inline_data_takes_the_kernel_route() -> Result<()> {
    let rig = Rig::on(ext4().mkfs("-O inline_data -I 256"))?;
    is_unsupported(&rig.rt, &rig.volume.file("file", &bytes(0, 60))?, Cause::Inline)?;
    rig.check().map(drop)
}

fn encrypted_files_take_the_kernel_route() -> Result<()> {
    let rig = Rig::on(ext4().mkfs("-O encrypt"))?;
    fs::create_dir(rig.volume.path("vault"))?;
    if let Err(error) = sys::encrypt(&File::open(rig.volume.path("vault"))?) {
        return skip(format!("this kernel has no fscrypt: {error}"));
    }
    is_unsupported(&rig.rt, &rig.volume.file("vault/file", &bytes(0, MIB))?, Cause::Encrypted)
}

fn verity_files_take_the_kernel_route() -> Result<()> {
    let rig = Rig::on(ext4().mkfs("-O verity"))?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    if let Err(error) = sys::enable_verity(&File::open(&path)?) {
        return skip(format!("this kernel has no fs-verity: {error}"));
    }
    let file = rig.rt.open(&path)?;
    ensure!(file.route().to_string().contains("verity"), "{}", file.route());
    same(&contents(&file)?, &bytes(0, MIB))
}

fn journalled_data_takes_the_kernel_route() -> Result<()> {
    let rig = Rig::on(ext4().options("data=journal"))?;
    is_unsupported(
        &rig.rt,
        &rig.volume.file("file", &bytes(0, MIB))?,
        Cause::MountOption("data=journal".into()),
    )
}

fn a_journalled_file_takes_the_kernel_route() -> Result<()> {
    let rig = Rig::on(ext4().options("nodelalloc"))?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    if sh(r#"chattr +j "$1""#, &[&path]).is_err() {
        return skip("chattr +j needs CAP_SYS_RESOURCE");
    }
    is_unsupported(&rig.rt, &path, Cause::Journalled)
}

fn dax_files_take_the_kernel_route() -> Result<()> {
    // A loop device cannot do DAX, so this needs a volume on persistent memory.
    let rig = Rig::on(given())?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let status = rustix::fs::statx(
        rustix::fs::CWD,
        &path,
        rustix::fs::AtFlags::empty(),
        rustix::fs::StatxFlags::empty(),
    )?;
    if !status.stx_attributes.contains(rustix::fs::StatxAttributes::DAX) {
        return skip("BYWAY_TEST_VOLUME is not mounted with DAX");
    }
    is_unsupported(&rig.rt, &path, Cause::Dax)
}

fn realtime_files_take_the_kernel_route() -> Result<()> {
    need_root()?;
    let image =
        File::options().read(true).write(true).create_new(true).open(scratch().join("rt"))?;
    image.set_len(64 * MIB)?;
    let (device, _attached) = sys::attach_loop(&image, 0, 0, 512, false)?;
    let option = format!("rtdev={}", device.display());
    let volume = match xfs().mkfs(&format!("-d rtinherit=1 -r {option}")).options(&option).mount() {
        Ok(volume) => volume,
        Err(error) => return skip(format!("no XFS realtime volumes here: {error:#}")),
    };
    let rig = Rig::serve(volume)?;
    is_unsupported(&rig.rt, &rig.volume.file("file", &bytes(0, MIB))?, Cause::Realtime)
}

/// Mounts another file system inside a served folder with `script`, which gets the mount point
/// and the served folder.
fn a_foreign_file_system_is_left_to_the_kernel(name: &str, script: &str) -> Result<()> {
    let rig = Rig::new()?;
    if !fs::read_to_string("/proc/filesystems")?.contains(name) {
        return skip(format!("this kernel has no {name}"));
    }
    let folder = rig.volume.path("inner");
    fs::create_dir(&folder)?;
    sh(script, &[&folder, rig.volume.dir(), scratch()])?;
    let path = rig.volume.file("inner/file", &bytes(0, MIB))?;
    is_unsupported(&rig.rt, &path, Cause::NotRegular)?;
    // Asked to serve it, the daemon either declines or serves nothing directly.
    match Daemon::serve_with(&[&folder], &[]) {
        Ok(daemon) => is_unsupported(&daemon.connect()?, &path, Cause::NotRegular),
        Err(error) if format!("{error:#}").contains("exit status") => Ok(()),
        Err(error) => Err(error),
    }
}

fn btrfs_takes_the_kernel_route() -> Result<()> {
    need_tool("mkfs.btrfs")?;
    let script =
        r#"truncate -s 128M "$3/image"; mkfs.btrfs -q "$3/image"; mount -o loop "$3/image" "$1""#;
    a_foreign_file_system_is_left_to_the_kernel("btrfs", script)
}

fn overlayfs_takes_the_kernel_route() -> Result<()> {
    let script = r#"cd "$2"; mkdir lower upper work
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay "$1""#;
    a_foreign_file_system_is_left_to_the_kernel("overlay", script)
}

enum When {
    BeforeTheOpen,
    WhileDirect,
}

fn before_the_open() -> When {
    When::BeforeTheOpen
}

fn while_direct() -> When {
    When::WhileDirect
}

/// Else whoever may write a privileged program could put their own code in it.
fn a_write_drops(when: When, grant: fn(&Path) -> Result<()>, has: fn(&Path) -> bool) -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("program", &bytes(0, MIB))?;
    let mut client = rig.client(Who::User(USER))?;
    if let When::WhileDirect = when {
        client.open_direct(0, &path, Flags::BOTH)?;
        client.apply(0, WRITE)?;
    }
    grant(&path)?;
    ensure!(has(&path));
    if let When::BeforeTheOpen = when {
        client.open(0, &path, Flags::BOTH)?;
        client.apply(0, WRITE)?;
        ensure!(!has(&path), "the privilege outlived a write");
    }
    // The daemon hears of another process's change a moment after it is made.
    eventually("a write drops the privilege", || client.apply(0, WRITE).map(|_| !has(&path)))?;
    client.await_direct(0)
}

fn a_write_drops_setuid(when: When) -> Result<()> {
    a_write_drops(
        when,
        |path| Ok(fs::set_permissions(path, Permissions::from_mode(0o6777))?),
        |path| fs::metadata(path).is_ok_and(|status| status.mode() & 0o6000 != 0),
    )
}

fn a_write_drops_file_capabilities(when: When) -> Result<()> {
    const NAME: &str = "security.capability";
    a_write_drops(
        when,
        |path| {
            // Revision 2 of the format, granting CAP_CHOWN.
            let value = [0x0200_0000_u32, 1, 0, 0, 0].map(u32::to_le_bytes).concat();
            Ok(rustix::fs::setxattr(path, NAME, &value, rustix::fs::XattrFlags::empty())?)
        },
        |path| rustix::fs::getxattr(path, NAME, &mut [0; 64]).is_ok(),
    )
}

/// Runs `ops` as a client and as an outsider, on a file each, with `restrict` applied after the open.
fn acts_as_the_kernel_would(flags: Flags, restrict: &str, ops: &[Op]) -> Result<Vec<Outcome>> {
    let rig = Rig::new()?;
    let mut results = Vec::new();
    let processes = [rig.client(Who::User(USER))?, rig.outsider(Who::User(USER))?];
    for (name, mut process) in ["real", "twin"].into_iter().zip(processes) {
        let path = rig.volume.file(name, &bytes(0, 64 * KIB))?;
        process.open(0, &path, flags)?;
        process.apply(0, Op::IsDirect)?;
        sh(restrict, &[&path])?;
        let mut outcomes = vec![process.try_open(1, &path, Flags::BOTH)?];
        for op in ops {
            process.apply(0, Op::IsDirect)?;
            outcomes.push(process.try_apply(0, op.clone())?);
        }
        results.push(outcomes);
    }
    ensure!(results[0] == results[1], "got {:?}, expected {:?}", results[0], results[1]);
    Ok(results.swap_remove(0))
}

fn an_immutable_file_refuses_writes() -> Result<()> {
    let ops = [WRITE, Op::SetLen(0), Op::ReadAll];
    let outcomes = acts_as_the_kernel_would(Flags::BOTH, r#"chattr +i "$1""#, &ops)?;
    ensure!(outcomes[..3].iter().all(|outcome| *outcome == Err(libc::EPERM)), "{outcomes:?}");
    Ok(())
}

fn an_append_only_file_takes_only_appends() -> Result<()> {
    let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    let ops =
        [Op::SetLen(0), Op::Fallocate { mode: punch, offset: 0, len: 4096 }, WRITE, Op::ReadAll];
    let flags = Flags::BOTH.with(libc::O_APPEND);
    let outcomes = acts_as_the_kernel_would(flags, r#"chattr +a "$1""#, &ops)?;
    ensure!(outcomes[..3].iter().all(|outcome| *outcome == Err(libc::EPERM)), "{outcomes:?}");
    Ok(())
}

fn a_read_only_mount_refuses_writes() -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let remount = || mount_remount(rig.volume.dir(), MountFlags::RDONLY, "");
    let writer = rig.direct(&path)?;
    ensure!(remount().is_err(), "remounted under a writer");
    drop(writer);
    eventually("the volume can be made read-only", || Ok(remount().is_ok()))?;
    let refusal = rig.rt.options().write(true).open(&path).err();
    ensure!(refusal.and_then(|error| error.raw_os_error()) == Some(libc::EROFS));
    let reader = rig.rt.open(&path)?;
    await_direct(&reader)?;
    same(&contents(&reader)?, &bytes(0, MIB))
}

fn a_remount_with_sync_is_noticed(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &bytes(0, MIB))?;
    let earlier = rig.direct(&path)?;
    mount_remount(rig.volume.dir(), MountFlags::SYNCHRONOUS, "")?;
    is_unsupported(&rig.rt, &path, Cause::MountOption("sync".into()))?;
    ensure!(!earlier.route().is_direct(), "the earlier open went direct again");
    drop(earlier);
    mount_remount(rig.volume.dir(), MountFlags::empty(), "")?;
    rig.direct(&path).map(drop)
}

/// The guest's second boot, like some hosts, refuses writes to a mounted device.
fn reads_are_direct_whether_or_not_the_device_takes_writes() -> Result<()> {
    // The daemon would map an image in tmpfs, as the guest's scratch folder is.
    let (host, spec) = (ext4().mount()?, through_the_device().size(16 * MIB));
    spec.format_image(&host.path("image"))?;
    let rig = Rig::serve(spec.mount_image(&host.path("image"))?)?;
    ensure!(rig.rt.status()?.volumes[0].medium == "block");
    let takes_writes = byway_kernel_shim::kernel_writes_mounted_devices(rig.volume.dir())?;
    let mut model = bytes(0, MIB);
    let path = rig.volume.file("file", &model)?;
    let file = rig.direct(&path)?;
    for (seed, (offset, len)) in (1..).zip([(0, 4096), (8192, 4096), (100_001, 5000)]) {
        let relayed = rig.rt.status()?.kernel_ops;
        file.write_all_at(&bytes(seed, len), offset)?;
        ensure!((rig.rt.status()?.kernel_ops == relayed) == takes_writes, "write {seed}");
        patch(&mut model, offset, &bytes(seed, len));
        file.sync_data()?;
        // The sync has pushed the bytes through the loop device.
        let image = fs::read(rig.volume.image())?;
        let block = &model[offset.next_multiple_of(4096) as usize..][..4096];
        ensure!(image.chunks(4096).any(|stored| stored == block), "write {seed} is not stored");
        await_direct(&file)?;
        rig.directly(|| same(&contents(&file)?, &model))?;
    }
    drop(file);
    let _remounted = rig.check()?;
    same(&fs::read(path)?, &model)
}

/// Grows a file as [`USER`] until that fails, and returns the error number and the length reached.
fn grow_until_refused(client: &mut Client, path: &Path) -> Result<(i32, u64)> {
    chown(path, Some(USER), Some(USER))?;
    client.open(0, path, Flags::BOTH)?;
    loop {
        client.apply(0, Op::IsDirect)?;
        if let Err(code) = client.try_apply(0, Op::Write(Fill { seed: 0, len: 256 * KIB }))? {
            client.apply(0, Op::SyncAll)?;
            return Ok((code, fs::metadata(path)?.len()));
        }
    }
}

fn reserved_blocks_are_not_the_clients() -> Result<()> {
    let rig = Rig::on(ext4().size(32 * MIB).mkfs("-m 50"))?;
    let path = rig.volume.file("file", &[])?;
    let mut client = rig.client(Who::User(USER))?;
    let (code, len) = grow_until_refused(&mut client, &path)?;
    ensure!(code == libc::ENOSPC && len < 16 * MIB, "error {code} at {len} bytes");
    for op in [Op::Fallocate { mode: 0, offset: len, len: MIB }, Op::PreallocateWritten(len + MIB)]
    {
        ensure!(client.try_apply(0, op.clone())? == Err(libc::ENOSPC), "{op:?}");
    }
    client.await_direct(0)?;
    client.apply(0, WRITE).context("an overwrite needs no space")?;
    rig.volume.file("root's", &bytes(0, 4 * MIB)).map(drop)
}

fn quotas_bind_the_client() -> Result<()> {
    need_tool("setquota")?;
    let volume = match ext4().mkfs("-O quota").options("usrquota").mount() {
        Ok(volume) => volume,
        Err(error) => return skip(format!("no ext4 quotas here: {error:#}")),
    };
    let rig = Rig::serve(volume)?;
    sh(&format!(r#"setquota -u {USER} 0 2048 0 0 "$1""#), &[rig.volume.dir()])?;
    let path = rig.volume.file("file", &[])?;
    let (code, len) = grow_until_refused(&mut rig.client(Who::User(USER))?, &path)?;
    ensure!(code == libc::EDQUOT && len <= 2 * MIB, "error {code} at {len} bytes");
    Ok(())
}

fn a_file_size_limit_binds_the_client() -> Result<()> {
    use rustix::process::{Resource, Rlimit, setrlimit};
    let rig = Rig::new()?;
    let path = rig.volume.file("file", &[])?;
    // Large enough for the memory that a client shares with the daemon.
    setrlimit(Resource::Fsize, Rlimit { current: Some(32 * MIB), maximum: None })?;
    // SIGXFSZ ends the client, as it would without Byway.
    let _ = grow_until_refused(&mut rig.client(Who::User(USER))?, &path);
    let len = fs::metadata(&path)?.len();
    ensure!(len == 32 * MIB, "the file grew to {len} bytes");
    Ok(())
}
