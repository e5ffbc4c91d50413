//! A routed disk keeps its contents while its function and its daemon are killed.

use std::fs::File;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rustix::process::{Signal, kill_process};

use crate::functions::served::*;
use crate::support::*;

tests![keep_their_contents(ext4), keep_their_contents(xfs_on_disk)];

/// What happens while a burst of commands is in flight.
#[derive(Clone, Copy, Debug)]
enum Event {
    Nothing,
    Visit,
    KillFunction,
    KillDaemon,
}

fn keep_their_contents(spec: Spec) -> Result<()> {
    let mut rig = Rig::on(spec.size(300 * MIB))?;
    let formats = select(&["raw", "qcow2", "luks", "plain", "qcow2+luks"][..]);
    let event = prop_oneof![
        12 => Just(Event::Nothing),
        4 => Just(Event::Visit),
        6 => Just(Event::KillFunction),
        1 => Just(Event::KillDaemon),
    ];
    // A function that keeps dying is restarted ever more slowly, so each server gets few events.
    let servers = vec(vec(event, 4..12), 2);
    check(
        1,
        (formats, any::<(bool, u64)>(), servers),
        |(format, (is_mirrored, seed), servers)| {
            let mut model = create(&rig, format)?;
            let key = if matches!(format, "raw" | "qcow2") { "" } else { KEY };
            if format.starts_with("qcow2") {
                on(&rig, "byway disk snapshot create vm base")?;
            }
            if is_mirrored {
                on(&rig, "byway disk mirror add vm vm.copy")?;
            }
            for (seed, events) in (seed / 2..).zip(servers) {
                let server = Server::start(&rig, &format!("--routed {key}"))?;
                let mut host = server.host(model)?;
                host.random.seed(seed);
                for event in events {
                    host.burst(|| disturb(&mut rig, &server, event))
                        .with_context(|| format!("{event:?}"))?;
                    host.work(1)?;
                }
                host.verify()?;
                server.stop()?;
                model = host.model;
            }
            same(&contents_of(&rig, &format!("vm {key}"))?, &model)
        },
    )?;
    rig.check().map(drop)
}

fn disturb(rig: &mut Rig, server: &Server, event: Event) -> Result<()> {
    match event {
        Event::Nothing => {}
        Event::Visit => drop(File::open(rig.volume.path("vm"))?),
        Event::KillFunction => {
            let function = server.function()?;
            kill_process(function, Signal::KILL)?;
            count(CUTS_AND_KILLS, "functions killed", 1);
            eventually("there is a new function", || Ok(server.function()? != function))?;
        }
        Event::KillDaemon => {
            rig.daemon.restart()?;
            count(CUTS_AND_KILLS, "daemons killed", 1);
        }
    }
    Ok(())
}
