//! Without the guard, a file is direct only if all who may write it are trusted with the volume.
//! Tests run in a PID namespace, where the guard does not load.

use super::*;

tests![
    only_trusted_writers_files_are_direct,
    the_top_folder_is_the_file_systems_not_the_mounts,
    the_settings_file_can_trust_users,
];

/// Owns the top folder, and has a private group of the same number.
const OWNER: u32 = 2001;
const OTHER: u32 = 2002;
/// A group of both.
const TEAM: u32 = 2003;

fn unguarded_rig(volume: Volume, dir: &Path, options: &[&str]) -> Result<Rig> {
    let daemon = Daemon::serve_exactly(&[dir], options)?;
    let rt = daemon.connect()?;
    if rt.status()?.volumes[0].guarded {
        return skip("the guard is active");
    }
    Ok(Rig { rt, daemon, volume })
}

/// Replaces an account file, in this test's mount namespace alone.
fn set_accounts(name: &str, text: &str) -> Result<()> {
    let ours = scratch().join(name);
    let is_new = !ours.exists();
    fs::write(&ours, text)?;
    if is_new {
        rustix::mount::mount_bind(ours, Path::new("/etc").join(name))?;
    }
    Ok(())
}

/// Sets an ACL with one named entry, a user (tag 2) or a group (tag 8), that may write.
fn grant(path: &Path, tag: u16, id: u32, mask: u16) -> Result<()> {
    let mut entries = [(1, 6, !0), (4, 4, !0), (tag, 6, id), (0x10, mask, !0), (0x20, 4, !0)];
    entries.sort();
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries {
        acl.extend(
            [&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat(),
        );
    }
    Ok(rustix::fs::setxattr(
        path,
        "system.posix_acl_access",
        &acl,
        rustix::fs::XattrFlags::empty(),
    )?)
}

fn file_of(rig: &Rig, name: &str, user: u32, group: u32, mode: u32) -> Result<std::path::PathBuf> {
    let path = rig.volume.file(name, &bytes(0, 64 * KIB))?;
    chown(&path, Some(user), Some(group))?;
    fs::set_permissions(&path, Permissions::from_mode(mode))?;
    Ok(path)
}

fn expect(rig: &Rig, path: &Path, direct: bool) -> Result<()> {
    match direct {
        true => rig.direct(path).map(drop),
        false => is_unsupported(&rig.rt, path, Cause::UntrustedWriters),
    }
    .with_context(|| format!("{path:?}"))
}

fn only_trusted_writers_files_are_direct() -> Result<()> {
    let volume = ext4().mount()?;
    let users = "root:x:0:0:::\nowner:x:2001:2001:::\nother:x:2002:2002:::\n";
    let groups = "root:x:0:\nother:x:2002:\nteam:x:2003:owner,other\nowner:x:2001:";
    set_accounts("passwd", users)?;
    set_accounts("group", &format!("{groups}\n"))?;
    let dir = volume.dir().to_owned();
    let rig = unguarded_rig(volume, &dir, &[])?;
    chown(&dir, Some(OWNER), None)?;

    for (user, group, mode, direct) in [
        (0, 0, 0o644, true),
        (OWNER, TEAM, 0o644, true),
        (OWNER, OWNER, 0o664, true),
        (0, OWNER, 0o664, true),
        (OWNER, OWNER, 0o646, false),
        (OWNER, TEAM, 0o664, false),
        (OWNER, OTHER, 0o664, false),
        (OWNER, 4444, 0o664, false),
        (OTHER, OTHER, 0o444, false),
    ] {
        let name = format!("{user}.{group}.{mode:o}");
        expect(&rig, &file_of(&rig, &name, user, group, mode)?, direct)?;
    }
    for (tag, id, mask, direct) in [
        (2, OWNER, 6, true),
        (2, OTHER, 4, true),
        (2, OTHER, 6, false),
        (8, OWNER, 6, true),
        (8, TEAM, 6, false),
    ] {
        let path = file_of(&rig, &format!("acl.{tag}.{id}.{mask}"), OWNER, TEAM, 0o644)?;
        grant(&path, tag, id, mask)?;
        expect(&rig, &path, direct)?;
    }
    let readable = rig.volume.path("0.0.644");
    rig.client(Who::User(OTHER))?.open_direct(0, &readable, Flags::READ)?;

    let file = rig.direct(&readable)?;
    fs::set_permissions(&readable, Permissions::from_mode(0o666))?;
    ensure!(await_kernel(&file)?.contains("--trust-users"), "{}", file.route());
    fs::set_permissions(&readable, Permissions::from_mode(0o644))?;
    await_direct(&file)?;

    set_accounts("group", &format!("{groups}other\n"))?;
    expect(&rig, &file_of(&rig, "a second member", OWNER, OWNER, 0o664)?, false)?;
    set_accounts("group", &format!("{groups}\n"))?;
    set_accounts("passwd", &format!("{users}third:x:2004:2001:::\n"))?;
    expect(&rig, &file_of(&rig, "another's primary group", OWNER, OWNER, 0o664)?, false)
}

fn the_top_folder_is_the_file_systems_not_the_mounts() -> Result<()> {
    let (volume, bound) = (ext4().mount()?, scratch().join("bound"));
    sh(r#"mkdir "$1" "$2"; mount --bind "$1" "$2""#, &[&volume.path("home"), &bound])?;
    chown(volume.dir(), Some(OWNER), None)?;
    chown(&bound, Some(OTHER), None)?;
    let rig = unguarded_rig(volume, &bound, &[])?;
    for (user, direct) in [(OWNER, true), (OTHER, false)] {
        file_of(&rig, &format!("home/{user}"), user, user, 0o644)?;
        expect(&rig, &bound.join(user.to_string()), direct)?;
    }
    Ok(())
}

fn the_settings_file_can_trust_users() -> Result<()> {
    let (volume, settings) = (ext4().mount()?, scratch().join("byway.toml"));
    fs::write(&settings, "trust-users = true\n")?;
    let dir = volume.dir().to_owned();
    let rig = unguarded_rig(volume, &dir, &["--config", settings.to_str().context("a path")?])?;
    expect(&rig, &file_of(&rig, "file", OTHER, TEAM, 0o666)?, true)
}
