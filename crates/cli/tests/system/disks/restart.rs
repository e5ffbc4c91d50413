//! A host keeps its disk when the daemon goes.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use byway_client::host::iova;
use byway_nvme::disk::{BAR_BYTES, RESUME, STATE_BYTES, Shape, Source};
use byway_nvme::memory::SharedMemory;
use byway_nvme::spec::{Command, PAGE, Status, admin, feature, nvm};
use byway_nvme::vfio_user::{self as wire, IntoBytes};
use byway_nvme::{control, registers};

use super::*;
use crate::support::host::{Host, await_interrupt};
use crate::support::raw::Control;

tests![
    the_controller_is_as_the_host_left_it(polled),
    the_controller_is_as_the_host_left_it(with_shadow_doorbells),
    each_command_completes_once(ext4),
    each_command_completes_once(ext4_on_disk),
    a_new_host_waits_for_the_daemon,
    forged_state_harms_nobody_else,
];

const OK: Status = Status::SUCCESS;

fn polled() -> bool {
    false
}

fn with_shadow_doorbells() -> bool {
    true
}

fn the_controller_is_as_the_host_left_it(is_guest: bool) -> Result<()> {
    let mut served = Served::new(ext4(), &[])?;
    let mut host = if is_guest { served.disk.guest() } else { served.disk.host() }?;
    let (interrupt, mut pair) = (host.interrupt(1)?, host.pair(1, 4)?);
    if is_guest {
        let shadows = [host.allocate(PAGE)?, host.allocate(PAGE)?];
        let dptr = [iova(&shadows[0]), iova(&shadows[1])];
        host.admin(Command { dptr, ..Command::new(admin::DOORBELL_BUFFER, 0) }, OK)?;
        host.shadows = Some(shadows);
    }
    let cache = |opcode| Command { cdw10: feature::WRITE_CACHE.into(), ..Command::new(opcode, 0) };
    host.admin(cache(admin::SET_FEATURES), OK)?;
    let request =
        host.with_admin(|host, it| host.submit(it, Command::new(admin::ASYNC_EVENT, 0)))?;
    let (page, unmapped) = (host.allocate(PAGE)?, host.allocate(PAGE)?);
    host.link.unmap(&unmapped)?;
    let upper_half = wire::DmaUnmap { argsz: 24, flags: 0, iova: 1 << 63, size: 1 << 63 };
    host.link.call(wire::DMA_UNMAP, upper_half.as_bytes(), &[])?;

    // Rings of four entries and three commands a round meet each restart at another place.
    for (round, end) in (2..).zip([Daemon::kill, Daemon::stop].repeat(2)) {
        end(&mut served.rig.daemon)?;
        _ = rustix::io::read(&interrupt, &mut [0; 8]);
        page.view().copy_from(&bytes(round, 4096));
        let write = Command { dptr: [iova(&page), 0], ..host.blocks(nvm::WRITE, 8 * round, 8) };
        let (state, completion) = std::thread::scope(|scope| {
            let starting = scope.spawn(|| served.rig.daemon.start());
            let completion = host.call(&mut pair, write)?.status();
            starting.join().expect("it does not panic")?;
            host.state().map(|state| (state, completion))
        })?;
        assert_eq!((state, completion), (registers::CSTS_READY, OK));
        await_interrupt(&interrupt)?;
        patch(&mut served.model, round * 4096, &bytes(round, 4096));
        same(&host.read(&mut pair, 0, 32768)?, &served.model[..32768])?;
        let stray = Command { dptr: [iova(&unmapped), 0], ..write };
        host.expect(&mut pair, stray, Status::DATA_TRANSFER_ERROR)?;
        assert_eq!(host.admin(cache(admin::GET_FEATURES), OK)?, 0);
    }
    let abort = Command { cdw10: u32::from(request) << 16, ..Command::new(admin::ABORT, 0) };
    let aborted = host.with_admin(|host, it| host.submit(it, abort).and(host.complete(it)))?;
    assert_eq!((aborted.cid, aborted.status()), (request, Status::ABORT_REQUESTED));
    served.finish()
}

/// Slow commands are overtaken, so their places in the submission queue are used again.
fn each_command_completes_once(volume: Spec) -> Result<()> {
    const DEPTH: usize = 31;
    let mut served = Served::new(volume, &[])?;
    let mut host = served.disk.host()?;
    let (mut pair, buffers) = (host.pair(1, DEPTH as u32 + 1)?, host.allocate(DEPTH * PAGE)?);
    let (daemon, model) = (&mut served.rig.daemon, &mut served.model);
    std::thread::scope(|scope| {
        let restarts = scope.spawn(|| {
            [Daemon::kill, Daemon::kill, Daemon::stop].repeat(2).into_iter().try_for_each(|end| {
                let rt = daemon.connect()?;
                let ops = || rt.status().map(|status| status.direct_ops + status.kernel_ops);
                eventually("the host's I/O goes on", || Ok(ops()? > 300))?;
                end(daemon).and_then(|()| daemon.start())
            })
        });
        let (mut random, mut free) = (fastrand::Rng::with_seed(1), Vec::from_iter(0..DEPTH));
        let mut in_flight = std::collections::HashMap::new();
        loop {
            while let Some(slot) = free.pop_if(|_| !restarts.is_finished()) {
                let (block, buffer) =
                    (slot + DEPTH * random.usize(..64), buffers.slice(slot * PAGE, PAGE));
                let opcode = match random.u8(..20) {
                    0 => nvm::FLUSH,
                    1..10 => nvm::READ,
                    _ => nvm::WRITE,
                };
                let command =
                    host.blocks(opcode, 8 * block as u64, 8).with_buffer(iova(&buffer), 4096);
                let expected = &mut model[block * PAGE..][..PAGE];
                match opcode {
                    nvm::WRITE => random.fill(expected),
                    _ => buffer.view().zero(),
                }
                if opcode != nvm::READ {
                    buffer.view().copy_from(expected);
                }
                in_flight.insert(host.submit(&mut pair, command)?, (slot, block));
            }
            if in_flight.is_empty() {
                return restarts.join().expect("it does not panic");
            }
            let done = host.complete(&mut pair)?;
            let (slot, block) = in_flight.remove(&done.cid).context("a command completed twice")?;
            ensure!(done.status() == OK, "{}", done.status());
            same(&host::held(&buffers.slice(slot * PAGE, PAGE)), &model[block * PAGE..][..PAGE])?;
            free.push(slot);
        }
    })?;
    same(&host.read(&mut pair, 0, 4096)?, &served.model[..4096])?;
    served.finish()
}

fn a_new_host_waits_for_the_daemon() -> Result<()> {
    let mut served = Served::new(ext4(), &[])?;
    let first = served.disk.host()?;
    served.rig.daemon.kill()?;
    // Two hosts give up, and the next waits.
    drop(first);
    drop(UnixStream::connect(&served.disk.socket)?);
    let socket = UnixStream::connect(&served.disk.socket)?;
    served.rig.daemon.start()?;
    let mut host = Host::new(socket, false)?;
    let mut pair = host.pair(1, 8)?;
    super::command::await_direct_disk(&served.rig)?;
    served.rig.directly(|| same(&host.read(&mut pair, 0, 8192)?, &served.model[..8192]))?;
    // Nor does a host that is waiting keep the command from stopping.
    served.rig.daemon.kill()?;
    ensure!(served.disk.stop()?.success() && host.state().is_err());
    Ok(())
}

fn forged_state_harms_nobody_else() -> Result<()> {
    let rig = Rig::new()?;
    let control = Control::connect(rig.daemon.socket())?;
    let file = control.open(std::fs::File::open(rig.volume.file("disk", &bytes(1, MIB))?)?)?;
    let ((_, bar), (state, fd)) =
        (SharedMemory::create("bar", BAR_BYTES)?, SharedMemory::create("state", STATE_BYTES)?);
    let (rings, ring_fd) = SharedMemory::create("rings", 4 * PAGE)?;
    let rings = byway_nvme::memory::Span::from(rings);
    let connect = || {
        let (ours, theirs) = UnixStream::pair()?;
        let shape = Shape { read_only: true, ..Shape::new(MIB) };
        let request = control::Request::Disk { source: Source::File(file.window), shape };
        control.ask(&request, &[theirs.as_fd()])?;
        let mut link = byway_client::host::Connection::new(ours)?;
        link.map(&rings, ring_fd.as_fd())?;
        Ok::<_, anyhow::Error>(link)
    };
    let fds = [bar.as_fd(), fd.as_fd(), bar.as_fd()];
    let unsealed = tempfile::tempfile()?;
    unsealed.set_len(STATE_BYTES as u64)?;
    let mut link = connect()?;
    for wrong in [&fds[..2], &[fds[0]; 3], &[fds[0], unsealed.as_fd(), fds[0]]] {
        ensure!(link.call(RESUME, &[], wrong).is_err());
    }
    link.call(RESUME, &[], &fds)?;
    ensure!(link.call(RESUME, &[], &fds).is_err());
    let at = |page: u64| iova(&rings) + page * PAGE as u64;
    rings
        .view()
        .write(0, &[Command::create_cq(1, 8, at(2), None), Command::create_sq(1, 8, at(3), 1)]);
    link.write_register(registers::AQA, &0x7_0007_u32.to_le_bytes())?;
    link.write_register(registers::ASQ, &at(0).to_le_bytes())?;
    link.write_register(registers::ACQ, &at(1).to_le_bytes())?;
    link.write_register(
        registers::CC,
        &(registers::CC_ENTRY_SIZES | registers::CC_ENABLE).to_le_bytes(),
    )?;
    link.write_register(registers::DOORBELLS, &2u32.to_le_bytes())?;
    ensure!(rig.rt.status()?.clients.iter().any(|client| client.queues == 1));
    drop(link);

    let (mut good, mut random) = (vec![0; 512 << 10], fastrand::Rng::with_seed(1));
    state.view().copy_to(&mut good);
    let used = Vec::from_iter((0..good.len()).filter(|at| good[*at] != 0));
    let journals = good.len() / 2 + PAGE..good.len();
    let mut resumed = 0;
    for _ in 0..200 {
        let mut link = connect()?;
        let mut forged = good.clone();
        (0..2).for_each(|_| {
            forged[used[random.usize(..used.len())] + random.usize(..3)] = random.u8(..)
        });
        for word in
            forged[journals.clone()].as_chunks_mut().0.iter_mut().step_by(random.usize(1..9))
        {
            *word = [1, 1 << 16 | 1, random.u64(..)][random.usize(..3)].to_le_bytes();
        }
        state.view().copy_from(&forged);
        resumed += usize::from(link.call(RESUME, &[], &fds).is_ok());
        link.read_register(registers::CSTS, 4)?;
    }
    ensure!(resumed > 20, "only {resumed} were taken up");
    let bystander = rig.direct(&rig.volume.file("bystander", &bytes(2, MIB))?)?;
    rig.directly(|| same(&contents(&bystander)?, &bytes(2, MIB)))
}
