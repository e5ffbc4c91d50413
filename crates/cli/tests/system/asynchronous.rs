//! `byway::tokio::File` on tokio's ordinary runtimes.

use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::task::{Context as TaskContext, Waker};
use std::time::Duration;

use byway::chain::kv;
use byway::tokio::File;
use proptest::collection::vec;
use proptest::prelude::*;
use rustix::process::Signal;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use crate::support::*;

tests![
    more_tasks_than_slots_all_finish(current_thread),
    more_tasks_than_slots_all_finish(multi_thread),
    a_batch_gives_what_each_read_would(ext4),
    a_batch_gives_what_each_read_would(ext4_on_disk),
    the_stream_matches_std(served),
    the_stream_matches_std(local),
    the_stream_matches_std(appending),
    dropped_and_forgotten_futures_hold_nothing_up,
    a_stopped_daemon_blocks_no_worker,
    reads_outlive_the_daemon(current_thread),
    reads_outlive_the_daemon(multi_thread),
    an_unflushed_write_survives_the_runtime(served),
    an_unflushed_write_survives_the_runtime(local),
    a_failed_background_write_is_reported,
    chains_run_on_either_route(served),
    chains_run_on_either_route(local),
    it_needs_no_io_uring,
];

const LEN: u64 = 4 * MIB;

fn current_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().expect("a runtime")
}

fn multi_thread() -> Runtime {
    Builder::new_multi_thread().worker_threads(3).enable_all().build().expect("a runtime")
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Served,
    Local,
    Appending,
}

fn served() -> Way {
    Way::Served
}

fn local() -> Way {
    Way::Local
}

fn appending() -> Way {
    Way::Appending
}

impl Way {
    fn options(self, rig: &Rig) -> byway::OpenOptions {
        let runtime = if self == Self::Local { byway::Runtime::local() } else { rig.rt.clone() };
        runtime.options().read(true).write(true).append(self == Self::Appending).clone()
    }
}

fn direct_file(rig: &Rig) -> Result<(Arc<File>, Arc<Vec<u8>>)> {
    let data = bytes(1, LEN);
    let file = rig.direct(&rig.volume.file("f", &data)?)?;
    Ok((Arc::new(file.into()), Arc::new(data)))
}

/// Reads and checks ranges of every size class, from `tasks` tasks at once.
async fn verify(file: &Arc<File>, data: &Arc<Vec<u8>>, tasks: u64, reads: u64) -> Result<()> {
    let task = |seed| {
        let (file, data) = (Arc::clone(file), Arc::clone(data));
        async move {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..reads {
                let most = [600_000, 20_000, 5000, 600][random.usize(1..16).ilog2() as usize];
                let (mut got, at) = (vec![0; random.usize(..most)], random.usize(..data.len()));
                let len = file.read_at(&mut got, at as u64).await?;
                same(&got[..len], &data[at..data.len().min(at + got.len())])?;
            }
            Ok(())
        }
    };
    (0..tasks).map(task).collect::<JoinSet<_>>().join_all().await.into_iter().collect()
}

fn more_tasks_than_slots_all_finish(tokio: Runtime) -> Result<()> {
    let rig = Rig::new()?;
    let (file, data) = direct_file(&rig)?;
    rig.directly(|| tokio.block_on(verify(&file, &data, 1000, 8)))?;
    let new = Arc::new(bytes(2, LEN));
    tokio.block_on(async {
        let piece = |range: std::ops::Range<usize>| {
            let (file, new) = (Arc::clone(&file), Arc::clone(&new));
            async move { file.write_all_at(&new[range.clone()], range.start as u64).await }
        };
        let small = (0..500).map(|index| index * 5000..(index + 1) * 5000);
        let writes: JoinSet<_> = small.chain(Some(2_500_000..LEN as usize)).map(piece).collect();
        writes.join_all().await.into_iter().collect::<std::io::Result<()>>()?;
        file.sync_data().await
    })?;
    same(&std::fs::read(rig.volume.path("f"))?, &new)
}

fn a_batch_gives_what_each_read_would(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let ((file, data), tokio) = (direct_file(&rig)?, current_thread());
    let offset = prop_oneof![8 => 0..LEN + 100, 1 => Just(u64::MAX - 5)];
    let len = prop_oneof![20 => 0..9000usize, 1 => 0..MIB as usize, 1 => Just(512 << 10)];
    check(20, vec((offset, len), 0..300), |wanted| {
        let mut buffers: Vec<_> = wanted.iter().map(|(_, len)| vec![0; *len]).collect();
        let reads = wanted.iter().zip(&mut buffers).map(|((at, _), into)| (*at, &mut into[..]));
        let results = tokio.block_on(file.read_batch(&mut reads.collect::<Vec<_>>()));
        ensure!(results.len() == wanted.len());
        for (((at, len), got), result) in wanted.iter().zip(buffers).zip(results) {
            if *at > i64::MAX as u64 {
                ensure!(result.is_err_and(|error| error.kind() == ErrorKind::InvalidInput));
            } else {
                let rest = data.get(*at as usize..).unwrap_or_default();
                same(&got[..result?], &rest[..rest.len().min(*len)])?;
            }
        }
        Ok(())
    })
}

#[derive(Clone, Debug)]
enum Step {
    Read(u64),
    /// A read that is polled once and dropped.
    Glance(usize),
    Write(u64),
    Seek(SeekFrom),
    ReadAt(u64),
}

fn the_stream_matches_std(way: Way) -> Result<()> {
    let (rig, tokio) = (Rig::new()?, multi_thread());
    let seek = prop_oneof![
        (0..90_000u64).prop_map(SeekFrom::Start),
        (-9000..9000i64).prop_map(SeekFrom::Current),
        (-9000..900i64).prop_map(SeekFrom::End),
    ];
    let step = prop_oneof![
        (0..40_000u64).prop_map(Step::Read),
        (1..9000usize).prop_map(Step::Glance),
        prop_oneof![9 => 1..9000u64, 1 => 1..3 * MIB].prop_map(Step::Write),
        seek.prop_map(Step::Seek),
        (0..90_000u64).prop_map(Step::ReadAt),
    ];
    check(12, vec(step, 1..30), |steps| {
        let (ours, theirs) = (rig.volume.path("f"), scratch().join("model"));
        std::fs::write(&ours, bytes(1, 60_000))?;
        std::fs::write(&theirs, bytes(1, 60_000))?;
        let mut options = std::fs::File::options();
        let mut model =
            options.read(true).write(true).append(way == Way::Appending).open(&theirs)?;
        tokio.block_on(async {
            let mut file = File::open_with(&way.options(&rig), &ours).await?;
            for (index, step) in steps.iter().enumerate() {
                let (mut got, mut expected) = (Vec::new(), Vec::new());
                match *step {
                    Step::Read(len) => {
                        (&mut file).take(len).read_to_end(&mut got).await?;
                        (&mut model).take(len).read_to_end(&mut expected)?;
                    }
                    Step::Glance(len) => {
                        got.resize(len, 0);

                        let len = poll_once(file.read(&mut got)).transpose()?.unwrap_or(0);
                        got.truncate(len);
                        (&mut model).take(len as u64).read_to_end(&mut expected)?;
                    }
                    Step::Write(len) => {
                        file.write_all(&bytes(index as u64, len)).await?;
                        model.write_all(&bytes(index as u64, len))?;
                    }
                    Step::Seek(to) => ensure!(file.seek(to).await.ok() == model.seek(to).ok()),
                    Step::ReadAt(at) => {
                        (got, expected) = (vec![0; 3000], vec![0; 3000]);
                        ensure!(
                            file.read_at(&mut got, at).await?
                                == model.read_at(&mut expected, at)?
                        );
                    }
                }
                same(&got, &expected)?;
            }
            ensure!(file.into_blocking().await?.stream_position()? == model.stream_position()?);
            same(&std::fs::read(&ours)?, &std::fs::read(&theirs)?)
        })
    })
}

fn poll_once<F: Future>(future: F) -> Option<F::Output> {
    match std::pin::pin!(future).poll(&mut TaskContext::from_waker(Waker::noop())) {
        std::task::Poll::Ready(output) => Some(output),
        std::task::Poll::Pending => None,
    }
}

fn dropped_and_forgotten_futures_hold_nothing_up() -> Result<()> {
    let rig = Rig::new()?;
    let (file, data) = direct_file(&rig)?;
    current_thread().block_on(async {
        verify(&file, &data, 2, 2).await?;
        let mut buffers: Vec<_> = (0..800).map(|index| vec![0; 100 << (index % 3 * 4)]).collect();
        rig.daemon.signal(Signal::STOP)?;
        for (index, buffer) in buffers.iter_mut().enumerate() {
            let mut read = Box::pin(tokio::task::unconstrained(file.read_at(buffer, 0)));
            if poll_once(read.as_mut()).is_some() {
                // The daemon had not quite stopped.
                drop(read);
                buffer.fill(0);
            } else if index % 4 > 0 {
                std::mem::forget(read);
            }
        }
        rig.daemon.signal(Signal::CONT)?;
        verify(&file, &data, 200, 4).await?;
        ensure!(buffers.iter().flatten().all(|byte| *byte == 0), "a caller's buffer was written");
        Ok(())
    })
}

fn a_stopped_daemon_blocks_no_worker() -> Result<()> {
    let rig = Rig::new()?;
    let ((file, data), other) = (direct_file(&rig)?, rig.volume.file("other", b"other")?);
    let doomed = File::from(rig.direct(&rig.volume.file("doomed", b"doomed")?)?);
    rig.daemon.signal(Signal::STOP)?;
    current_thread().block_on(async {
        // Only this thread can let the daemon go on, so nothing here may wait for it.
        let resume = async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            drop(doomed);
            tokio::time::sleep(Duration::from_millis(50)).await;
            rig.daemon.signal(Signal::CONT)
        };
        let open = async { Ok(File::open(&rig.rt, &other).await?) };
        let sync = async { Ok(file.sync_all().await?) };
        let (opened, ..) = tokio::try_join!(open, verify(&file, &data, 4, 4), sync, resume)?;
        ensure!(opened.route().await?.is_direct());
        Ok(())
    })
}

fn reads_outlive_the_daemon(tokio: Runtime) -> Result<()> {
    let mut rig = Rig::new()?;
    let (file, data) = direct_file(&rig)?;
    tokio.block_on(async {
        verify(&file, &data, 8, 8).await?;
        rig.daemon.signal(Signal::STOP)?;
        let kill = async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            rig.daemon.kill()
        };
        tokio::try_join!(verify(&file, &data, 300, 3), kill)
    })?;
    rig.daemon.start()?;
    eventually("the file is direct again", || Ok(tokio.block_on(file.route())?.is_direct()))?;
    rig.directly(|| tokio.block_on(verify(&file, &data, 8, 8)))
}

fn an_unflushed_write_survives_the_runtime(way: Way) -> Result<()> {
    let rig = Rig::new()?;
    for seed in 0..10 {
        let (path, data) =
            (rig.volume.file(&format!("f{seed}"), b"")?, bytes(seed, 1 + seed * 70_000));
        let tokio = if seed % 2 == 0 { current_thread() } else { multi_thread() };
        tokio.block_on(async {
            File::open_with(&way.options(&rig), &path).await?.write_all(&data).await
        })?;
        drop(tokio);
        same(&std::fs::read(&path)?, &data)?;
    }
    Ok(())
}

fn a_failed_background_write_is_reported() -> Result<()> {
    let rig = Rig::new()?;
    current_thread().block_on(async {
        let mut file = File::open(&rig.rt, rig.volume.file("f", b"kept")?).await?;
        let written = file.write_all(b"lost").await;
        // A read in between must not swallow the error.
        ensure!(file.read_at(&mut [0; 9], 0).await? == 4);
        let error = written.and(file.sync_data().await).err().context("no error")?;
        ensure!(error.raw_os_error() == Some(libc::EBADF), "{error}");
        Ok(())
    })
}

fn chains_run_on_either_route(way: Way) -> Result<()> {
    let rig = Rig::new()?;
    let path = rig.volume.path("db");
    kv::create(std::io::BufWriter::new(std::fs::File::create(&path)?), 2)?;
    multi_thread().block_on(async {
        let file = Arc::new(File::open_with(&way.options(&rig), &path).await?);
        let lookup = |key: u64| {
            let file = Arc::clone(&file);
            async move {
                let (get, mut output) = (kv::Get::new(key), [0; kv::VALUE_BYTES]);
                let len = file.run_chain(get.request(), &mut output).await?;
                let value = kv::Get::value(&output[..len]).context("the key is missing")?;
                same(kv::trim(value), key.to_string().as_bytes())?;
                ensure!(file.run_chain(get.request(), &mut [0; 1]).await.is_err());
                Ok(())
            }
        };
        (0..300)
            .map(lookup)
            .collect::<JoinSet<_>>()
            .join_all()
            .await
            .into_iter()
            .collect::<Result<()>>()
    })?;
    ensure!((rig.rt.status()?.direct_ops >= 600) == (way == Way::Served));
    Ok(())
}

fn it_needs_no_io_uring() -> Result<()> {
    let rig = Rig::new()?;
    let calls = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
    let rules = calls.into_iter().map(|call| (call, Vec::new())).collect();
    let machine = std::env::consts::ARCH.try_into()?;
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::KillProcess, machine)?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)?;
    let (file, data) = direct_file(&rig)?;
    rig.directly(|| multi_thread().block_on(verify(&file, &data, 32, 20)))
}
