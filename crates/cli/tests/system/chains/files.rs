//! Chains that read several files, and long results.

use std::os::fd::OwnedFd;

use byway::chain::{MAX_FILES, MAX_RESULT_BYTES, Request};
use byway_client::host::iova;
use byway_nvme::control;
use byway_nvme::spec::{self, Status};
use proptest::strategy::Strategy;

use super::*;
use crate::support::host::{Host, held};
use crate::support::raw::Control;

tests![
    each_call_gives_the_bytes_on_each_mix_of_routes,
    a_chain_outlives_the_daemon_and_lets_its_files_close,
    the_iommu_checks_each_file,
    the_command_takes_several_files,
];

/// Returns the (file, offset, length) ranges of its input back to back, reading three a hop.
const CONCATENATE: &str = "BYWAY_CHAIN(concatenate, chain) {
    static __u64 next, asked;
    __u64 *input = (void *)chain->scratch;
    byway_append(chain, chain->data, asked);
    for (asked = 0; chain->next_count < 3 && next * 8 < chain->input_len; next += 3) {
        byway_read_file(chain, input[next], input[next + 1], input[next + 2]);
        asked += input[next + 2];
    }
    return chain->next_count ? 0 : byway_done(chain, 0);
}";

const LEN: u64 = 100_000;

fn input(ranges: &[[u64; 3]]) -> Vec<u8> {
    ranges.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The result of a chain through each of the three interfaces.
fn results(
    rt: &Runtime,
    files: &[&File],
    request: Request<'_>,
) -> Result<[std::io::Result<Vec<u8>>; 3]> {
    let (mut output, (first, others)) = (vec![0; MAX_RESULT_BYTES], (files[0], &files[1..]));
    let blocking = first.run_chain_with(others, request, &mut output);
    let blocking = blocking.map(|len| output[..len].to_vec());

    let mut queue = rt.queue(1, MAX_RESULT_BYTES)?;
    let started = queue.chain_with(0, first, others, request);
    let queued = started.and_then(|()| queue.wait().expect("it was started").result);
    let queued = queued.map(|len| queue.buffer(0)[..len].to_vec());

    let clones = files.iter().map(|file| file.try_clone().map(byway::tokio::File::from));
    let (files, mut output) = (clones.collect::<Result<Vec<_>, _>>()?, vec![0; MAX_RESULT_BYTES]);
    let others = Vec::from_iter(&files[1..]);
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let awaited = tokio.block_on(files[0].run_chain_with(&others, request, &mut output));
    Ok([blocking, queued, awaited.map(|len| output[..len].to_vec())])
}

fn each_call_gives_the_bytes_on_each_mix_of_routes() -> Result<()> {
    let (concatenate, ram, disk) =
        (function(CONCATENATE)?, ext4().mount()?, xfs_on_disk().mount()?);
    let daemon = Daemon::serve_with(&[ram.dir(), disk.dir()], &[])?;
    let rig = Rig { rt: daemon.connect()?, daemon, volume: ram };
    let data = [0, 1, 2, 3, 4].map(|seed| bytes(seed, LEN));
    let in_ram = rig.direct(&rig.volume.file("0", &data[0])?)?;
    let on_disk = rig.direct(&disk.file("1", &data[1])?)?;
    let paths = [rig.volume.file("2", &data[2])?, disk.file("3", &data[3])?];
    let relayed = [rig.direct(&paths[0])?, rig.direct(&paths[1])?];
    let _outsiders = [fs::File::open(&paths[0])?, fs::File::open(&paths[1])?];
    let local = Runtime::local().open(rig.volume.file("4", &data[4])?)?;
    let files = [&in_ram, &on_disk, &relayed[0], &relayed[1], &local];
    let compare = |files: &[&File], ranges: &[[u64; 3]]| {
        let part =
            |&[file, at, len]: &[u64; 3]| &data[file as usize][at as usize..][..len as usize];
        let (expected, input) =
            (ranges.iter().map(part).collect::<Vec<_>>().concat(), input(ranges));
        let results = results(&rig.rt, files, concatenate.request(0, 0, &input))?;
        results.into_iter().try_for_each(|result| same(&result?, &expected))
    };

    let before = rig.rt.status()?.direct_ops;
    rig.directly(|| {
        compare(&files[..2], &[[1, 7, 60_000], [0, 9, 5000], [1, 0, 500], [0, 1, 36]])
    })?;
    ensure!(rig.rt.status()?.direct_ops == before + 3, "a chain is one command");
    rig.directly(|| compare(&files[..1], &[[0, 5, MAX_RESULT_BYTES as u64]]))?;
    let ranges = |files| vec((0..files, 0..LEN - 5000, 0..5000u64).prop_map(Into::into), 0..13);
    check(
        30,
        (2..=5u64).prop_flat_map(|n| ranges(n).prop_map(move |it| (n, it))),
        |(n, ranges)| compare(&files[..n as usize], &ranges),
    )?;

    let write_only = rig.rt.options().write(true).open(rig.volume.file("5", &data[0])?)?;
    for (files, ranges, words) in [
        (&files[..2], [[0, 0, 1], [2, 0, 1]], "a file that the chain was not given"),
        (&files[..2], [[0, 0, 1], [256, 0, 1]], "a file that the chain was not given"),
        (&[&in_ram, &write_only], [[0, 0, 1], [1, 0, 1]], "Bad file descriptor"),
        (&[&in_ram; MAX_FILES + 1], [[0, 0, 1]; 2], "1 to 64 files"),
    ] {
        for result in results(&rig.rt, files, concatenate.request(0, 0, &input(&ranges)))? {
            let error = result.err().context("the chain succeeded")?;
            ensure!(error.to_string().contains(words), "{error}");
        }
    }
    Ok(())
}

fn a_chain_outlives_the_daemon_and_lets_its_files_close() -> Result<()> {
    let (concatenate, Rig { rt, mut daemon, volume }) = (function(CONCATENATE)?, Rig::new()?);
    let [index, heap] = [0, 1].map(|seed| bytes(seed, LEN));
    let (first, input) = (rt.open(volume.file("index", &index)?)?, input(&[[1, 3, 50], [0, 1, 9]]));
    let (second, mut queue) = (rt.open(volume.file("heap", &heap)?)?, rt.queue(200, 64)?);
    for kills in [true, false] {
        await_direct(&first).and(await_direct(&second))?;
        for slot in 0..200 {
            queue.chain_with(slot, &first, &[&second], concatenate.request(0, 0, &input))?;
        }
        if kills {
            daemon.kill()?;
        }
        while let Some(done) = queue.wait() {
            same(
                &queue.buffer(done.slot)[..done.result?],
                &[&heap[3..53], &index[1..10]].concat(),
            )?;
        }
        if kills {
            daemon.start()?;
        }
    }
    drop(second);
    ensure!(rt.status()?.files.len() == 1, "the queue keeps the second file open");
    Ok(())
}

fn the_iommu_checks_each_file() -> Result<()> {
    let (concatenate, rig) = (function(CONCATENATE)?, Rig::new()?);
    let (ours, theirs) =
        (Control::connect(rig.daemon.socket())?, Control::connect(rig.daemon.socket())?);
    let open = |control: &Control, name: &str| {
        let handle = control.open(fs::File::open(rig.volume.file(name, name.as_bytes())?)?)?;
        control
            .ask(&control::Request::Attach { window: handle.window, needs_lease: false }, &[])?;
        Ok::<_, anyhow::Error>(handle)
    };
    let (first, second) = (open(&ours, "first")?, open(&ours, "other")?);
    let (closed, foreign) = (open(&ours, "closed")?, open(&theirs, "secret")?);
    ours.ask(&control::Request::Close(closed.window), &[])?;
    let fds = ours.ask(&control::Request::Controller, &[])?.1;
    let [link, _kick] = <[OwnedFd; 2]>::try_from(fds).ok().context("no controller")?;
    let mut host = Host::new(link.into(), false)?;
    host.file = Some(first);

    let (mut pair, buffer) = (host.pair(1, 8)?, host.allocate(8192)?);
    let image = concatenate.image().context("no image")?.encode();
    buffer.view().copy_from(&image);
    let (cdw10, cdw11) = (image.len() as u32, concatenate.id());
    let load = spec::Command { cdw10, cdw11, ..spec::Command::new(byway_nvme::chain::LOAD, 0) };
    host.admin(load.with_buffer(iova(&buffer), cdw10), Status::SUCCESS)?;
    let input = input(&[[1, 0, 5]]);
    for (others, status) in [
        (&[second][..], Status::SUCCESS),
        (&[closed], Status::LBA_OUT_OF_RANGE),
        (&[foreign], Status::LBA_OUT_OF_RANGE),
        (&[second; MAX_FILES], Status::INVALID_FIELD),
    ] {
        let request = concatenate.request(0, 0, &input);
        let command = byway_client::functions::command((first, others), request, buffer.view(), 5);
        let before = held(&buffer);
        host.expect(&mut pair, command, status)?;
        same(&held(&buffer)[..5], if status == Status::SUCCESS { b"other" } else { &before[..5] })?;
    }
    Ok(())
}

fn the_command_takes_several_files() -> Result<()> {
    let (object, paths) = (compile(CONCATENATE)?, ["a", "b"].map(|name| scratch().join(name)));
    fs::write(&paths[0], "world").and(fs::write(&paths[1], "hello "))?;
    let options = ["--input", "1,0,6,0,0,5", "--output", "raw"];
    ensure!(
        run(byway().args(["bpf", "run"]).arg(object).args(paths).args(options))? == "hello world"
    );
    Ok(())
}
