//! The metrics of errors, revocations, pollers, folders and mirrors.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::{Service, open_direct};
use crate::command::refusal;
use crate::functions::served::{Server, create, on};
use crate::support::*;

tests![errors_revocations_and_load_are_counted, a_mirrors_health_is_shown];

/// The value of the one series that starts with `series`, if it is there.
fn metric(series: &str) -> Result<Option<f64>> {
    let (path, mut text) = (scratch().join("metrics"), String::new());
    eventually("the metrics are offered", || Ok(path.exists()))?;
    let mut socket = UnixStream::connect(path)?;
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    socket.read_to_string(&mut text)?;
    let lines: Vec<_> = text.lines().filter(|line| line.starts_with(series)).collect();
    ensure!(lines.len() <= 1, "{lines:?}");
    Ok(lines.first().and_then(|line| line.rsplit(' ').next()?.parse().ok()))
}

fn await_metric(series: &str, value: Option<f64>) -> Result<()> {
    eventually(&format!("{series} is {value:?}"), || Ok(metric(series)? == value))
}

fn errors_revocations_and_load_are_counted() -> Result<()> {
    let volume = ext4().mount()?;
    let (missing, settings) = (volume.path("missing"), "metrics = 'metrics'\npollers = 2");
    let service = Service::start(&[volume.dir(), &missing], settings)?;
    let up = |dir| metric(&format!("byway_volume_up{{dir={dir:?}}}"));
    assert_eq!((up(volume.dir())?, up(&missing)?), (Some(1.0), Some(0.0)));

    let path = volume.file("f", &bytes(1, 4096))?;
    let file = open_direct(&service.rt, &path)?;
    same(&contents(&file)?, &bytes(1, 4096))?;
    let queues = |poller| metric(&format!("byway_poller_queues{{poller=\"{poller}\"}}"));
    assert_eq!((queues(0)?, queues(1)?), (Some(1.0), Some(0.0)));
    ensure!(metric("byway_poller_busy_seconds_total{poller=\"0\"}")? > Some(0.0));
    eventually("the poller has taken time", || {
        (0..100).try_for_each(|_| file.write_all_at(&[1; 512], 0))?;
        Ok(metric("byway_poller_cpu_seconds_total{poller=\"0\"}")? > Some(0.0))
    })?;

    let revocations = |cause| format!("byway_revocations_total{{cause=\"{cause}\"}}");
    assert_eq!(metric(&revocations("opened"))?, Some(0.0));
    drop(fs::File::open(&path)?);
    await_metric(&revocations("opened"), Some(1.0))?;
    await_direct(&file)?;
    service.rt.pause(volume.dir())?;
    assert_eq!(metric(&revocations("paused"))?, Some(1.0));
    assert_eq!(metric(&format!("byway_volume_paused{{dir={:?}}}", volume.dir()))?, Some(1.0));
    service.rt.resume(volume.dir())?;

    await_direct(&file)?;
    ensure!(file.preallocate_written(128 * MIB).is_err());
    let errors =
        |kind| metric(&format!("byway_tenant_errors_total{{tenant=\"uid:0\",kind=\"{kind}\"}}"));
    assert_eq!(
        (errors("no_space")?, errors("io")?, errors("other")?),
        (Some(1.0), Some(0.0), Some(0.0))
    );

    assert_eq!(metric("byway_last_reload_successful")?, Some(1.0));
    refusal(&mut service.change(&[volume.dir()], "")?, "`pollers`, `metrics`")?;
    assert_eq!(metric("byway_last_reload_successful")?, Some(0.0));
    Ok(())
}

fn a_mirrors_health_is_shown() -> Result<()> {
    let volume = ext4().mount()?;
    let option = format!("--metrics={}", scratch().join("metrics").display());
    let daemon = Daemon::serve_with(&[volume.dir()], &[&option])?;
    let rig = Rig { rt: daemon.connect()?, daemon, volume };
    create(&rig, "raw")?;
    let server = Server::start(&rig, "--routed")?;
    assert_eq!(metric("byway_mirror_degraded{")?, None);
    on(&rig, "byway disk mirror add vm copy")?;
    await_metric("byway_mirror_degraded{", Some(0.0))?;
    await_metric("byway_mirror_resync_bytes{", Some(0.0))?;
    ensure!(on(&rig, "byway status")?.contains("healthy"));
    server.stop()?;
    await_metric("byway_mirror_degraded{", None)?;

    fs::remove_file(rig.volume.path("copy"))?;
    let _server = Server::start(&rig, "")?;
    assert_eq!(
        (metric("byway_mirror_degraded{")?, metric("byway_mirror_failed{")?),
        (Some(1.0), Some(1.0))
    );
    let said = on(&rig, "byway status")?;
    ensure!(
        said.lines().any(|line| line.contains("/vm ") && line.contains("a leg has failed")),
        "{said}"
    );
    Ok(())
}
