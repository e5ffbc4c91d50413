//! Commands that name what is not theirs, or that make no sense.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use byway_client::host::iova;
use byway_nvme::control::{Reply, Request};
use byway_nvme::disk::{Shape, Source};
use byway_nvme::spec::{Command, Status, nvm};
use byway_nvme::vendor::{self, Handle, MAX_TRANSFER};
use byway_nvme::vfio_user::IntoBytes;

use super::*;
use crate::support::host::held;

on_every_controller![bad_commands_fail_alone, transfers_have_a_limit, random_commands_stay_inside];
tests![
    foreign_raw_and_closed_addresses_are_refused(files_in_ram),
    foreign_raw_and_closed_addresses_are_refused(files_on_disk),
    a_read_only_open_is_never_written(files_in_ram),
    a_read_only_open_is_never_written(files_on_disk),
    a_read_only_open_makes_no_writable_disk(files_in_ram),
    a_disk_reaches_only_its_file(disk_in_ram),
    a_disk_reaches_only_its_file(disk_on_disk),
];

const BLOCKS: u64 = SIZE / 512;

fn bad_commands_fail_alone(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, mut pair) = fixture.connect()?;
    let page = host.allocate(4096)?;
    let write = Command { dptr: [iova(&page), 0], ..host.blocks(nvm::WRITE, 0, 8) };
    let past_the_end = Command { dptr: write.dptr, ..host.blocks(nvm::READ, BLOCKS - 1, 2) };
    let cases = [
        (Command { opcode: 0x7f, ..write }, Status::INVALID_OPCODE),
        (Command { opcode: 0xfd, ..write }, Status::INVALID_OPCODE),
        (Command { nsid: 0, ..write }, Status::INVALID_NAMESPACE),
        (Command { nsid: 2, ..write }, Status::INVALID_NAMESPACE),
        (Command { nsid: u32::MAX, ..write }, Status::INVALID_NAMESPACE),
        (Command { flags: 1, ..write }, Status::INVALID_FIELD),
        (Command { flags: 0xc0, ..write }, Status::INVALID_FIELD),
        (write.with_start(u64::MAX), Status::LBA_OUT_OF_RANGE),
        (past_the_end, Status::LBA_OUT_OF_RANGE),
        (Command { dptr: [0, 0], ..write }, Status::DATA_TRANSFER_ERROR),
        (Command { dptr: [u64::MAX - 4095, 0], ..write }, Status::DATA_TRANSFER_ERROR),
        (Command { dptr: [iova(&page) + 1, 0], ..write }, Status::PRP_OFFSET_INVALID),
        (write.with_buffer(iova(&page), 4095), Status::DATA_SGL_LENGTH_INVALID),
        (write.with_buffer(u64::MAX - 100, 4096), Status::DATA_TRANSFER_ERROR),
        (
            Command { flags: Command::SGL, dptr: [iova(&page), 2 << 60 | 16], ..write },
            Status::SGL_DESCRIPTOR_TYPE_INVALID,
        ),
    ];
    // In one batch with good commands between them.
    let good = Command { dptr: write.dptr, ..host.blocks(nvm::READ, 0, 8) };
    let batch = cases.into_iter().flat_map(|case| [case, (good, Status::SUCCESS)]);
    let due: Vec<_> = batch.map(|(command, status)| (pair.push(command), status)).collect();
    host.ring_sq(pair.id, pair.tail())?;
    let got = due.iter().map(|_| host.complete(&mut pair).map(|done| (done.cid, done.status())));
    let mut got = got.collect::<Result<Vec<_>>>()?;
    got.sort_by_key(|(cid, _)| *cid);
    assert_eq!(got, due);
    fixture.finish_with(host, pair)
}

fn transfers_have_a_limit(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, mut pair) = fixture.connect()?;
    assert_eq!(4096 << host.identify(1, 0)?[77], MAX_TRANSFER);
    let data = bytes(3, MAX_TRANSFER as u64);
    host.write(&mut pair, 512, &data)?;
    patch(&mut fixture.model, 512, &data);
    same(&host.read(&mut pair, 0, MAX_TRANSFER)?, &fixture.model[..MAX_TRANSFER])?;
    let buffer = host.allocate(32 << 20)?;
    for opcode in [nvm::READ, nvm::WRITE] {
        for blocks in [MAX_TRANSFER as u32 / 512 + 1, 0x1_0000] {
            let command = host.blocks(opcode, 0, blocks).with_buffer(iova(&buffer), 32 << 20);
            host.expect(&mut pair, command, Status::INVALID_FIELD)?;
        }
    }
    // Write Zeroes moves no data, and so has no such limit.
    let zeroes = host.blocks(nvm::WRITE_ZEROES, 3, MAX_TRANSFER as u32 / 512 + 1);
    host.expect(&mut pair, zeroes, Status::SUCCESS)?;
    patch(&mut fixture.model, 3 * 512, &vec![0; MAX_TRANSFER + 512]);
    fixture.finish_with(host, pair)
}

fn random_commands_stay_inside(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, mut pair) = fixture.connect()?;
    let (memory, mut random) = (host.allocate(1 << 16)?, fastrand::Rng::with_seed(7));
    for _ in 0..600 {
        let opcode = [0, 1, 2, 8, 9, random.u8(..0x80)][random.usize(..6)];
        let mut command = host.blocks(opcode, random.u64(..BLOCKS - 64), random.u32(1..=16));
        command.dptr = [0; 2].map(|_| iova(&memory) + 4096 * random.u64(..16));
        for _ in 0..random.usize(..4) {
            // Not the upper part of the start, by which a client may rightly grow its file.
            let at = [random.usize(1..40), random.usize(48..64)][random.usize(..2)];
            command.as_mut_bytes()[at] ^= 1 << random.u8(..8);
        }
        // It must complete, as itself, with whatever status.
        host.call(&mut pair, command)?;
    }
    drop(host);
    fixture.model = stored(&fixture.path)?;
    fixture.finish()
}

/// Sends every command that reads or changes a file at `handle`, and at the raw `blocks`.
fn refuse_all(host: &mut Host, pair: &mut Pair, handle: Handle, blocks: &[u64]) -> Result<()> {
    let page = host.allocate(8192)?;
    page.view().copy_from(&[0x5a; 8192]);
    let standard = [nvm::READ, nvm::WRITE, nvm::WRITE_ZEROES].into_iter().flat_map(|opcode| {
        blocks.iter().map(move |block| Command::blocks(opcode, handle.nsid, *block, 1))
    });
    let by_bytes = [vendor::READ_BYTES].into_iter().chain(CHANGES);
    for command in standard.chain(by_bytes.map(|opcode| handle.command(opcode, 0, 512))) {
        let command = Command { dptr: [iova(&page), 0], mptr: iova(&page) + 4096, ..command };
        let status = host.call(pair, command)?.status();
        let refusals = [Status::LBA_OUT_OF_RANGE, Status::INVALID_OPCODE];
        ensure!(refusals.contains(&status), "{status} for {command:x?}");
    }
    same(&held(&page), &[0x5a; 8192])
}

const CHANGES: [u8; 5] = [
    vendor::WRITE_BYTES,
    vendor::APPEND,
    vendor::RESIZE,
    vendor::ALLOCATE,
    vendor::PREALLOCATE_WRITTEN,
];

fn foreign_raw_and_closed_addresses_are_refused(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (owner, owner_pair) = fixture.connect()?;
    let theirs = owner.file.context("no file")?;
    let own = fixture.rig.volume.file("own", &bytes(4, MIB))?;
    let mut host = fixture.client(File::options().read(true).write(true).open(&own)?)?;
    let (mut pair, ours) = (host.pair(1, 8)?, host.file.context("no file")?);
    same(&host.read(&mut pair, 0, 512)?, &bytes(4, 512))?;

    refuse_all(&mut host, &mut pair, theirs, &[theirs.window.vba(0)])?;
    // One block in each MiB of the volume, so that some lie in each file.
    let raw: Vec<u64> = (0..64).map(|mib| mib * 2048).collect();
    refuse_all(&mut host, &mut pair, Handle { window: vendor::WindowId(0), ..ours }, &raw)?;
    fixture.controls[1].ask(&Request::Close(ours.window), &[])?;
    // The closed window must not come back to life as the next file that is opened.
    fixture.controls[1].open(File::options().read(true).write(true).open(&own)?)?;
    refuse_all(&mut host, &mut pair, ours, &[ours.window.vba(0)])?;
    drop(host);
    same(&stored(&own)?, &bytes(4, MIB))?;
    fixture.finish_with(owner, owner_pair)
}

fn a_read_only_open_is_never_written(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    // Another client makes the file's table writable.
    let (mut writer, mut writer_pair) = fixture.connect()?;
    let mut host = fixture.client(File::open(&fixture.path)?)?;
    writer.write(&mut writer_pair, 0, &fixture.model[..512])?;
    let (mut pair, handle) = (host.pair(1, 8)?, host.file.context("no file")?);
    let page = host.allocate(8192)?;
    let standard = [nvm::WRITE, nvm::WRITE_ZEROES].map(|opcode| host.blocks(opcode, 0, 1));
    for command in standard.into_iter().chain(CHANGES.map(|code| handle.command(code, 0, 512))) {
        let command = Command { dptr: [iova(&page), 0], mptr: iova(&page) + 4096, ..command };
        host.expect(&mut pair, command, Status::ACCESS_DENIED)?;
    }
    drop(writer);
    fixture.finish_with(host, pair)
}

fn a_read_only_open_makes_no_writable_disk(setup: Setup) -> Result<()> {
    let fixture = Fixture::new(setup)?;
    let control = Control::connect(fixture.rig.daemon.socket())?;
    let reader = control.open(File::open(&fixture.path)?)?.window;
    let appender =
        control.open(File::options().read(true).append(true).open(&fixture.path)?)?.window;
    let ((ours, theirs), pipe) = (UnixStream::pair()?, std::io::pipe()?);
    let (writable, stranger) = (Shape::new(SIZE), vendor::WindowId(1));
    let read_only = Shape { read_only: true, ..writable };
    for (window, shape, fd) in [
        (reader, writable, theirs.as_fd()),
        (appender, writable, theirs.as_fd()),
        (stranger, read_only, theirs.as_fd()),
        (reader, read_only, pipe.0.as_fd()),
        (reader, Shape { block_size: 0, ..read_only }, theirs.as_fd()),
        (reader, Shape { bytes: u64::MAX - 511, ..read_only }, theirs.as_fd()),
        (reader, Shape { max_transfer: 1 << 31, ..read_only }, theirs.as_fd()),
    ] {
        let reply = control.ask(&Request::Disk { source: Source::File(window), shape }, &[fd])?.0;
        ensure!(matches!(reply, Reply::Error { .. }), "{reply:?} for {window:?} and {shape:?}");
    }
    // A disk that claims more than its file has shows nothing beyond the file.
    let shape = Shape { bytes: 1 << 40, ..read_only };
    control.ask(&Request::Disk { source: Source::File(reader), shape }, &[theirs.as_fd()])?;
    let mut host = Host::new(ours, false)?;
    let (mut pair, page) = (host.pair(1, 8)?, host.allocate(4096)?);
    let beyond = Command { dptr: [iova(&page), 0], ..host.blocks(nvm::READ, BLOCKS, 8) };
    host.expect(&mut pair, beyond, Status::LBA_OUT_OF_RANGE)?;
    // Closing the file takes the disk away.
    control.ask(&Request::Close(reader), &[])?;
    ensure!(host.state().is_err(), "the disk outlived its file");
    drop(control);
    fixture.finish()
}

fn a_disk_reaches_only_its_file(setup: Setup) -> Result<()> {
    let mut fixture = Fixture::new(setup)?;
    let (mut host, mut pair) = fixture.connect()?;
    // The first few windows include the bystander's, the command's and the disk's own.
    for window in (1..8).map(vendor::WindowId) {
        refuse_all(&mut host, &mut pair, Handle { nsid: 1, window }, &[window.vba(0), BLOCKS])?;
    }
    fixture.finish_with(host, pair)
}
