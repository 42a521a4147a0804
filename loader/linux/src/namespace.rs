//! Which grant a path leads to.
//!
//! Symbolic links and `..` are followed here, so the kernel only ever gets plain names beneath one grant, and is told to
//! follow no link. Whatever is renamed meanwhile, the file that it finds is in that grant.
//!
//! Each name that the module gives must be in a grant or be a [`Passage`]. A link's target may pass other places, as
//! long as it ends in a grant. If it does not, the error is the same whatever is there.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use sfi_core::host::supervision::check_limits;
use sfi_memory::Grant;
use sfi_module::Error;
use sfi_module::halt::{Failure, Outcome, refusal};

use crate::directories::{Directory, Location, refuse_procfs};
use crate::given::Given;
use crate::grants::Grants;
use crate::passages::{MOST_LINKS, Passage, names, open_handle};
use crate::public;

pub enum Place<'a> {
    Granted(Location<'a>),
    Passage(Passage),
    Given(Arc<Given>),
}

/// What a call does if its path's last name is a symbolic link.
#[derive(Clone, Copy, PartialEq)]
pub enum LastLink {
    Follow,
    /// Unless the path ends with a slash.
    Keep,
    /// For calls that change a directory's entries.
    KeepAlways,
}

/// Who may have chosen a name, which decides where it may lead.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Module,
    LinkInGrant,
    LinkOutside,
}

/// What one path can reach.
struct Namespace<'a> {
    grants: &'a Grants,
    for_every_domain: Option<&'a Directory>,
}

const NOT_GRANTED: &str = "the path is in no granted directory; grant it";

/// What `getpwuid` tells a domain.
const USERS_HOME: &str = "/nonexistent";

pub fn not_granted() -> Failure {
    refusal(Errno::ACCESS, NOT_GRANTED)
}

/// Names `system` in a refusal that it would have prevented, and says that the user has no home.
pub fn with_remedy(failure: Failure, grants: &Grants, path: &Path) -> Failure {
    match failure {
        Failure::Errno(errno, Some(NOT_GRANTED)) if !grants.has_system && public::is_in_system(path) => {
            refusal(errno, "the path is among the system's data; grant it, or all of that with `system`")
        }
        // Programs look for their settings there, and some give up on any other error. Only the name decides this.
        Failure::Errno(_, Some(NOT_GRANTED)) if path.starts_with(USERS_HOME) => Errno::NOENT.into(),
        failure => failure,
    }
}

impl<'a> Place<'a> {
    pub fn granted(self) -> Outcome<Location<'a>> {
        match self {
            Self::Granted(location) => Ok(location),
            Self::Passage(_) => Err(not_granted()),
            Self::Given(_) => Err(refusal(Errno::ACCESS, "the file was given only to be opened")),
        }
    }
}

/// The path's place if it has no symbolic link in it, which the kernel will tell. None if it needs [`resolve`] anyway.
pub fn at_face_value<'a>(grants: &'a Grants, path: &Path) -> Option<Location<'a>> {
    let is_plain = grants.protected.is_empty() && !path.components().any(|part| part == Component::ParentDir);
    let location = is_plain.then(|| Namespace::new(grants, path).locate(path))??;
    (!location.directory.is_public).then_some(location)
}

/// For an absolute path.
pub fn resolve<'a>(grants: &'a Grants, path: &Path, last: LastLink) -> Outcome<Place<'a>> {
    let namespace = Namespace::new(grants, path);
    let end = namespace.walk(path, last)?;
    match namespace.locate(&end) {
        Some(location) => Ok(Place::Granted(location)),
        None => namespace.passage(&end).cloned().map(Place::Passage).ok_or_else(not_granted),
    }
}

/// The host's name for a path that has no symbolic link in it. None for a directory that is made up.
pub fn host_path(grants: &Grants, path: &Path) -> Option<PathBuf> {
    if !grants.has_other_names {
        return Some(path.into());
    }
    let namespace = Namespace::new(grants, path);
    match namespace.locate(path) {
        Some(location) => Some(location.host_path()),
        None => namespace.passage(path).map_or(Some(path), Passage::host_path).map(Into::into),
    }
}

/// Fails if a name that the host has chosen hides another grant, or is hidden by a symbolic link or a file.
pub fn check_names(grants: &Grants) -> Result<(), Error> {
    let is_hidden = |grant: &&Arc<Directory>| match resolve(grants, &grant.name, LastLink::Keep) {
        Ok(Place::Granted(found)) => found.path() != grant.name || found.host_path() != grant.source,
        // This is a host function, whose caller's time is up.
        Err(Failure::Halt(_)) => false,
        _ => true,
    };
    let mut own = grants.directories.iter().filter(|grant| grants.has_other_names && !grant.is_public);
    let Some(hidden) = own.find(is_hidden) else { return Ok(()) };
    let [source, name] = [&hidden.source, &hidden.name].map(|it| sfi_verifier::escape(it.as_os_str().as_bytes()));
    Err(Error::Invalid(format!(
        "{source} cannot be granted as {name}: with the other grants, that name leads elsewhere"
    )))
}

fn ends_with_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}

impl<'a> Namespace<'a> {
    fn new(grants: &'a Grants, path: &Path) -> Self {
        Self { grants, for_every_domain: public::named_by(path) }
    }

    fn directories(&self) -> impl Iterator<Item = &'a Directory> {
        self.grants.directories.iter().map(|directory| &**directory).chain(self.for_every_domain)
    }

    fn locate(&self, path: &Path) -> Option<Location<'a>> {
        // Where names are chosen, an outer grant may lack the directories that lead to an inner one.
        let is_gap = |location: &Location| {
            self.grants.has_other_names
                && path != location.directory.name
                && self.passage(path).is_some_and(|passage| passage.identity.kind.is_dir())
                && matches!(location.open(libc::O_PATH | libc::O_NOFOLLOW, 0), Err(Failure::Errno(Errno::NOENT, _)))
        };
        self.nearest_grant(path).filter(|location| !is_gap(location))
    }

    /// The nearest of the host's own grants serves a path. A public one serves if none does, or gives more.
    fn nearest_grant(&self, path: &Path) -> Option<Location<'a>> {
        let nearest = |is_wanted: fn(&Directory) -> bool| {
            let found = self.directories().filter(|it| is_wanted(it)).filter_map(|it| it.locate(path));
            found.max_by_key(|it| (it.directory.name.as_os_str().len(), it.directory.grant == Grant::Writable))
        };
        let is_writable = |location: &Location| location.directory.grant == Grant::Writable;
        match (nearest(|it| !it.is_public), nearest(|it| it.is_public)) {
            // Under another name a grant has other files, so only nearness counts.
            (Some(own), Some(public)) if own.directory.has_other_name() => {
                Some(if own.directory.name.starts_with(&public.directory.name) { own } else { public })
            }
            // A writable directory allows more than a writable file in it does.
            (Some(own), _) if is_writable(&own) && own.directory.is_one_file => {
                let directory = nearest(|it| !(it.is_public || it.is_one_file));
                directory.filter(|it| is_writable(it) && it.host_path() == own.host_path()).or(Some(own))
            }
            (Some(own), _) if is_writable(&own) => Some(own),
            (_, Some(public)) if is_writable(&public) => Some(public),
            (own, public) => own.or(public),
        }
    }

    fn passage(&self, path: &Path) -> Option<&'a Passage> {
        let real = self.directories().filter(|it| !it.has_other_name()).flat_map(|directory| &directory.passages);
        real.chain(&self.grants.made_up).find(|passage| passage.path == path)
    }

    fn shows(&self, path: &Path) -> bool {
        self.locate(path).is_some() || self.passage(path).is_some()
    }

    /// Returns the same place by plain names, with any ending that makes a difference to the kernel.
    fn walk(&self, path: &Path, last: LastLink) -> Outcome<PathBuf> {
        let mut left: Vec<(OsString, Source)> = names(path).map(|name| (name, Source::Module)).collect();
        let (mut here, mut links, mut has_slash) = (PathBuf::from("/"), 0, ends_with_slash(path));
        let follows_last = last == LastLink::Follow || last == LastLink::Keep && has_slash;
        while let Some((name, source)) = left.pop() {
            check_limits()?;
            if name == "." || name == ".." {
                // Coming back from a directory would tell that it exists.
                if name == ".." && source != Source::LinkOutside && !self.shows(&here) {
                    return Err(not_granted());
                }
                if name == ".." {
                    self.locate(&here.join(".")).map(|searched| searched.open(libc::O_PATH, 0)).transpose()?;
                    here.pop();
                }
                if left.is_empty() {
                    return Ok(here.join("."));
                }
                continue;
            }
            let next = here.join(&name);
            let fail = |errno: Errno| if self.shows(&next) { errno.into() } else { not_granted() };
            let found = match self.look_at(&next, source) {
                Err(Failure::Errno(Errno::NOENT, _)) if left.is_empty() => {
                    here = next;
                    break;
                }
                found => found?,
            };
            match found.target {
                Some(_) if left.is_empty() && !follows_last => here = next,
                Some(_) if links == MOST_LINKS => return Err(fail(Errno::LOOP)),
                Some(target) => {
                    links += 1;
                    has_slash |= left.is_empty() && ends_with_slash(&target);
                    let in_grant = self.locate(&next);
                    if let Some(link) = &in_grant {
                        check_may_follow(link, left.is_empty())?;
                        // A module can make a link that leads through one of the host's, and choose the names after that.
                        left.iter_mut().for_each(|(_, source)| *source = Source::Module);
                    }
                    let source = if in_grant.is_some() { Source::LinkInGrant } else { Source::LinkOutside };
                    left.extend(names(&target).map(|name| (name, source)));
                    if target.is_absolute() {
                        here = "/".into();
                    }
                }
                None if !left.is_empty() && !found.identity.kind.is_dir() => return Err(fail(Errno::NOTDIR)),
                None => here = found.path,
            }
        }
        Ok(if has_slash { here.join("") } else { here })
    }

    /// For a path of which only the last name can be a link. A read-only grant is given its own name.
    fn look_at(&self, path: &Path, source: Source) -> Outcome<Passage> {
        if let Some(location) = self.locate(path) {
            let handle = location.open(libc::O_PATH | libc::O_NOFOLLOW, 0)?;
            if location.directory.is_public {
                refuse_unless_open_to_all(&handle)?;
            }
            let found = Passage::of(path.into(), &handle)?;
            let by_own_name = |protected: &Passage| {
                let grants = self.directories().filter(|it| it.source == protected.path && it.grant == Grant::ReadOnly);
                let grant = grants.min_by_key(|it| it.name != path)?;
                Some(Passage { path: grant.name.clone(), ..protected.clone() })
            };
            return Ok(self.grants.protected_as(found.identity).and_then(by_own_name).unwrap_or(found));
        }
        match self.passage(path) {
            Some(passage) => Ok(passage.clone()),
            None if source == Source::Module => Err(not_granted()),
            None => {
                let handle = open_handle(path).and_then(|handle| refuse_procfs(&handle).map(|()| handle));
                handle.and_then(|handle| Passage::of(path.into(), &handle)).map_err(|_| not_granted())
            }
        }
    }
}

/// Applies the mount's `nosymfollow`, and `fs.protected_symlinks`, which is for a path's last link.
fn check_may_follow(link: &Location, is_last: bool) -> Outcome<()> {
    const ST_NOSYMFOLLOW: u64 = 0x2000;
    // The kernel tests that setting before it sees that it was told to follow no link.
    if is_last && let Err(refused @ Failure::Errno(Errno::ACCESS, _)) = link.open(libc::O_PATH, 0) {
        return Err(refused);
    }
    let mount = rustix::fs::fstatvfs(link.open(libc::O_PATH | libc::O_NOFOLLOW, 0)?)?;
    if mount.f_flag.bits() & ST_NOSYMFOLLOW == 0 { Ok(()) } else { Err(Errno::LOOP.into()) }
}

/// The host may be root, and some systems keep credentials under `/usr/lib`.
fn refuse_unless_open_to_all(handle: &OwnedFd) -> Outcome<()> {
    let mode = rustix::fs::fstat(handle)?.st_mode;
    let needed = if mode & libc::S_IFMT == libc::S_IFDIR { libc::S_IROTH | libc::S_IXOTH } else { libc::S_IROTH };
    if mode & needed == needed { Ok(()) } else { Err(refusal(Errno::ACCESS, "not every user may read it")) }
}
