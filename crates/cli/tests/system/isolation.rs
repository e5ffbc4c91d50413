//! No client reads or changes a byte of a file that it could not open.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use byway_nvme::spec::{Command, Status, nvm};
use byway_nvme::vendor::{self, WindowId};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rustix::process::Signal;

use crate::support::raw::RawClient;
use crate::support::recorder::{Fault, Recorder};
use crate::support::*;

tests![
    reused_blocks_stay_private(ext4),
    reused_blocks_stay_private(xfs),
    reused_blocks_stay_private(ext4_on_disk),
    reused_blocks_stay_private(given),
    a_truncating_ioctl_open_leaves_no_table_behind(ext4),
    a_truncating_ioctl_open_leaves_no_table_behind(xfs),
    forged_commands_reach_nothing(ext4),
    forged_commands_reach_nothing(ext4_on_disk),
    forged_commands_reach_nothing(given),
    a_slow_write_lands_before_its_blocks_are_freed(by_an_outsider),
    a_slow_write_lands_before_its_blocks_are_freed(by_another_client),
    a_slow_write_lands_before_its_blocks_are_freed(after_killing_the_daemon),
    a_slow_write_lands_before_its_blocks_are_freed(after_stopping_the_daemon),
    a_slow_write_lands_before_its_blocks_are_freed(after_killing_the_writer),
];
roles![hammer, forge];

const STRANGER: u32 = 1001;
const OWNER: u32 = 1002;
/// What the stranger writes.
const LITTER: u8 = 0x11;
/// What the owner writes.
const SECRET: u8 = 0x22;
const LEN: u64 = MIB;

fn private_file(volume: &Volume, name: &str, user: u32, data: &[u8]) -> Result<PathBuf> {
    let path = volume.file(name, data)?;
    chown(&path, Some(user), Some(user))?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    Ok(path)
}

fn is_all(path: &Path, marker: u8) -> Result<()> {
    let data = stored(path)?;
    same(&data, &vec![marker; data.len()]).with_context(|| format!("{} changed", path.display()))
}

/// Keeps a deep queue of reads and writes going on its own file, and renews the file on request.
fn hammer(parent: &mut Channel) -> Result<()> {
    const DEPTH: usize = 16;
    const PIECE: usize = 32 << 10;
    let path: PathBuf = parent.recv()?;
    let rt = byway::Runtime::new()?;
    let file = rt.options().read(true).write(true).open(path)?;
    let mut queue = rt.queue(DEPTH, PIECE)?;
    let (mut rng, mut reads) = (fastrand::Rng::with_seed(seed()), 0);
    while parent.recv::<bool>()? {
        file.write_all_at(&vec![LITTER; LEN as usize], 0)?;
        file.sync_all()?;
        await_direct(&file)?;
        parent.send(&())?;
        let mut idle: Vec<usize> = (0..DEPTH).collect();
        loop {
            if !parent.is_ready()? {
                for slot in idle.drain(..) {
                    let offset =
                        rng.u64(..LEN - PIECE as u64) & !rng.choice([0, 4095]).unwrap_or(0);
                    // Most slots read, so that the freed blocks are not all taken back at once.
                    if slot % 4 == 0 {
                        queue.buffer_mut(slot).fill(LITTER);
                        queue.write(slot, &file, offset, PIECE / 8)?;
                    } else {
                        queue.read(slot, &file, offset, PIECE)?;
                    }
                }
                queue.submit();
            }
            let Some(completion) = queue.wait() else { break };
            match completion.result {
                Err(error) if error.kind() == ErrorKind::StorageFull => {}
                result => drop(result?),
            }
            ensure!(!queue.buffer(completion.slot).contains(&SECRET), "read another user's data");
            reads += u64::from(completion.slot % 4 != 0);
            idle.push(completion.slot);
        }
    }
    count(VERIFIED, "reads of reused blocks, searched for another user's data", reads);
    Ok(())
}

/// A way to take blocks from a file.
#[derive(Clone, Copy, Debug)]
enum Release {
    Truncate,
    OpenTruncating,
    SetLen(Api),
    Punch(Api),
    Collapse(Api),
}

fn reused_blocks_stay_private(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let litter = private_file(&rig.volume, "litter", STRANGER, &[])?;
    let secret = private_file(&rig.volume, "secret", OWNER, &[])?;
    rig.volume.leave_free(5 * LEN)?;
    let mut stranger = Child::spawn(hammer, Who::User(STRANGER), rig.daemon.socket())?;
    stranger.send(&litter)?;
    let pair = |user| anyhow::Ok([rig.client(Who::User(user))?, rig.outsider(Who::User(user))?]);
    let (mut accomplices, mut owners) = (pair(STRANGER)?, pair(OWNER)?);
    let refusal = accomplices[0].try_open(0, &secret, Flags::READ)?;
    ensure!(refusal == Err(libc::EACCES), "opening another user's file: {refusal:?}");

    let api = || select(&[Api::Byway, Api::Std][..]);
    let release = prop_oneof![
        Just(Release::Truncate),
        Just(Release::OpenTruncating),
        api().prop_map(Release::SetLen),
        api().prop_map(Release::Punch),
        api().prop_map(Release::Collapse),
    ];
    check(120, (release, api(), 0..2000_u64), |(release, writer, micros)| {
        stranger.send(&true)?;
        stranger.recv::<()>()?;
        std::thread::sleep(Duration::from_micros(micros));
        let mut apply = |api: Api, op| {
            let accomplice = &mut accomplices[api as usize];
            accomplice.open(0, &litter, Flags::BOTH)?;
            accomplice.apply(0, Op::IsDirect)?;
            accomplice.apply(0, op)?;
            accomplice.close(0)
        };
        let free = |mode| Op::Fallocate { mode, offset: 4096, len: LEN - 8192 };
        match release {
            Release::Truncate => sys::truncate(&litter, 0)?,
            Release::OpenTruncating => drop(File::create(&litter)?),
            Release::SetLen(api) => apply(api, Op::SetLen(100))?,
            Release::Punch(api) => {
                apply(api, free(libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE))?
            }
            Release::Collapse(api) => apply(api, free(libc::FALLOC_FL_COLLAPSE_RANGE))?,
        }
        let owner = &mut owners[writer as usize];
        owner.open(0, &secret, Flags::BOTH)?;
        owner.apply(0, Op::SyncAll)?;
        owner.apply(0, Op::Mark { offset: 0, len: 3 * LEN / 2, marker: SECRET })?;
        owner.apply(0, Op::SyncAll)?;
        is_all(&secret, SECRET)?;
        // These blocks, still full of the secret, are the stranger's to reuse.
        owner.apply(0, Op::SetLen(0))?;
        owner.apply(0, Op::SyncAll)?;
        owner.close(0)
    })?;
    stranger.send(&false)?;
    stranger.finish()?;
    drop((accomplices, owners));
    rig.check().map(drop)
}

/// An open with access mode 3 does not stop a lease, and with `O_TRUNC` it truncates only after it has
/// looked for one. So the daemon may take its lease in between.
fn a_truncating_ioctl_open_leaves_no_table_behind(spec: Spec) -> Result<()> {
    use rustix::fs::{Mode, OFlags};
    let rig = Rig::on(spec)?;
    let path = rig.volume.file("file", &[])?;
    let file = rig.direct(&path)?;
    let started = std::time::Instant::now();

    while started.elapsed() < Duration::from_secs(5) {
        file.write_all_at(&[LITTER; 4096], 0)?;
        std::thread::scope(|scope| {
            let flags = OFlags::ACCMODE | OFlags::TRUNC;
            let path = &path;
            let opener = scope.spawn(move || rustix::fs::open(path, flags, Mode::empty()));
            while !opener.is_finished() {
                // Such an open may also wait on a lease that it never broke, until someone else does.
                File::open(path)?;
                (0..3).for_each(|_| drop(file.route()));
            }
            anyhow::Ok(opener.join().expect("no panic")?)
        })?;
        eventually("the freed blocks are out of reach", || {
            Ok(file.read_at(&mut [0; 4096], 0)? == 0)
        })?;
    }

    Ok(())
}

/// Opcode, how far the window is from the true one (or none), offset and length.
type Forgery = (u8, Option<i32>, u64, u32);

/// Proves read access to one file, then sends whatever commands the test makes up.
fn forge(parent: &mut Channel) -> Result<()> {
    let mut raw = RawClient::connect(&byway::socket_path())?;
    let handle = raw.attach(File::open(parent.recv::<PathBuf>()?)?)?;
    while let Ok(forgeries) = parent.recv::<Vec<Forgery>>() {
        let mut served = 0_u32;
        for (opcode, distance, offset, len) in forgeries {
            let window = WindowId(distance.map_or(0, |by| handle.window.0.wrapping_add_signed(by)));
            let command = match opcode {
                nvm::READ | nvm::WRITE | nvm::WRITE_ZEROES => Command::blocks(
                    opcode,
                    handle.nsid,
                    window.vba(offset / 512),
                    len.div_ceil(512),
                ),
                _ => vendor::Handle { window, ..handle }.command(opcode, offset, len.into()),
            };
            let (status, data) = raw.run(command, LITTER)?;
            ensure!(!data.contains(&SECRET), "{command:?} read another user's data");
            served += u32::from(status == Status::SUCCESS);
        }
        parent.send(&served)?;
    }
    Ok(())
}

fn forged_commands_reach_nothing(spec: Spec) -> Result<()> {
    const PUBLIC: u8 = 0x33;
    let rig = Rig::on(spec)?;
    let public = private_file(&rig.volume, "public", OWNER, &vec![PUBLIC; LEN as usize])?;
    fs::set_permissions(&public, Permissions::from_mode(0o644))?;
    let secret = private_file(&rig.volume, "secret", OWNER, &vec![SECRET; 8 * LEN as usize])?;
    let mut owner = rig.client(Who::User(OWNER))?;
    for (slot, path) in [&secret, &public, &secret].into_iter().enumerate() {
        owner.open_direct(slot, path, Flags::BOTH)?;
    }
    let mut stranger = Child::spawn(forge, Who::User(STRANGER), rig.daemon.socket())?;
    stranger.send(&public)?;

    let opcodes = vec![
        nvm::READ,
        nvm::WRITE,
        nvm::WRITE_ZEROES,
        vendor::READ_BYTES,
        vendor::WRITE_BYTES,
        vendor::APPEND,
        vendor::RESIZE,
        vendor::ALLOCATE,
        vendor::PREALLOCATE_WRITTEN,
    ];
    let distance = prop_oneof![Just(Some(0)), Just(None), (-3..4).prop_map(Some)];
    let forgery = (select(opcodes), distance, prop_oneof![0..LEN, 0..64 * MIB], 1..8192_u32);
    let mut served = 0;
    check(30, vec(forgery, 1..100), |forgeries: Vec<Forgery>| {
        owner.await_direct(1)?;
        stranger.send(&forgeries)?;
        served += stranger.recv::<u32>()?;
        count(VERIFIED, "forged commands", forgeries.len() as u64);
        same(&owner.read_all(1)?, &vec![PUBLIC; LEN as usize])?;
        same(&owner.read_all(0)?, &vec![SECRET; 8 * LEN as usize])
    })?;
    ensure!(served > 0, "not even the honest reads were served");
    drop((stranger, owner));
    rig.check().map(drop)
}

/// Frees the blocks of a file, given the rig and the process that is writing to it.
type Theft = fn(&mut Rig, &mut Option<Client>, byway::File, &Path) -> Result<()>;

fn by_an_outsider() -> Theft {
    |_, _, _, path| Ok(sys::truncate(path, 0)?)
}

fn by_another_client() -> Theft {
    |_, _, file, _| Ok(file.set_len(0)?)
}

fn after_killing_the_daemon() -> Theft {
    |rig, _, _, path| rig.daemon.kill().and_then(|()| Ok(sys::truncate(path, 0)?))
}

fn after_stopping_the_daemon() -> Theft {
    |rig, _, _, path| {
        rig.daemon.signal(Signal::STOP)?;
        sys::truncate(path, 0)?;
        // By now its watchdog has ended it.
        rig.daemon.kill()
    }
}

fn after_killing_the_writer() -> Theft {
    |_, writer, file, path| {
        drop((writer.take(), file));
        Ok(sys::truncate(path, 0)?)
    }
}

fn a_slow_write_lands_before_its_blocks_are_freed(theft: Theft) -> Result<()> {
    const DELAY: Duration = Duration::from_secs(2);
    let mut recorder = Recorder::start(ext4_on_disk().size(16 * MIB))?;
    let mut rig = Rig::serve(recorder.mount()?)?;
    let path = private_file(&rig.volume, "litter", STRANGER, &bytes(0, LEN))?;
    rig.volume.leave_free(LEN)?;
    let mut writer = rig.client(Who::User(STRANGER))?;
    writer.open(0, &path, Flags::BOTH)?;
    let file = rig.direct(&path)?;

    recorder.inject(Fault::DelayWrites { marker: LITTER, by: DELAY })?;
    writer.start(0, Op::Mark { offset: LEN / 2, len: 64 * KIB, marker: LITTER })?;
    eventually("the write is under way", || Ok(recorder.progress()?.struck > 0))?;
    recorder.heal()?;
    let mut writer = Some(writer);
    promptly(|| theft(&mut rig, &mut writer, file, &path))?;
    let secrets = rig.volume.fill_up(SECRET)?;
    eventually("the write has landed", || Ok(recorder.progress()?.delayed == 0))?;
    secrets.iter().try_for_each(|secret| is_all(secret, SECRET))?;
    drop(writer);
    rig.check().map(drop)
}
