//! Several domains from Rust. It is run as `pair_host STORE NEWER SHOP`.

#[path = "shop_stubs.rs"]
mod shop;
#[path = "store_stubs.rs"]
mod store;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use sfi_tainted::{Config, Entries, Error, Grant, HostFunction, Module, Pool, Ptr, Region, Result, Wrapper};

fn main() -> Result<()> {
    let paths: Vec<_> = std::env::args().skip(1).collect();
    let (mut server, newer) = (store::Library::open(&paths[0])?, store::Library::open(&paths[1])?);
    let mut config = Config::new();
    config.import("extra", HostFunction::constant(7));
    let mut builder = shop::Library::builder(&Module::open(&paths[2])?, config)?;
    builder.link_all(&server)?;

    let pool = Pool::new(1);
    let token = shop::new_account(&mut builder.lease(&pool, b"a")?.enter(), 40)?;
    let mut tenant = builder.lease(&pool, b"a")?;
    assert_eq!(shop::pay(&mut tenant.enter(), token, 2)?.unverified(), 42);
    assert!(matches!(builder.lease(&pool, b"b"), Err(Error::PoolFull(1))));
    drop(tenant);
    assert!(matches!(shop::pay(&mut builder.lease(&pool, b"b")?.enter(), token, 2), Err(Error::Link { .. })));

    // What is dropped after its lease has ended is freed in a later one.
    let stores = store::Library::builder(&Module::open(&paths[0])?, Config::new().memory_limit(16 << 20).clone())?;
    for _ in 0..20 {
        let mut tenant = stores.lease(&pool, b"a")?;
        let block = tenant.enter().allocate::<u8>(2 << 20)?;
        drop((tenant, block));
    }

    let mut client = builder.start()?;
    let domain = client.domain()?.clone();
    let (c, s) = (&mut client.enter_shared(), &mut server.enter_shared());
    assert_eq!((shop::check_all(c)?.unverified(), shop::ask_extra(c, 1)?.unverified()), (0, 7));
    domain.enter()?.rebind("version", newer.link("version")?)?;
    let account = store::open_account(s, 100)?.address().unverified();
    domain.enter()?.rebind("extra", server.link_with("deposit", &[account])?)?;
    assert_eq!((shop::ask_version(c)?.unverified(), shop::ask_extra(c, 5)?.unverified()), (2, 105));
    assert!(server.link("print").is_err_and(|error| error.to_string().contains("variadic")));

    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let counter = Wrapper::new(move |_| Ok(_ = counted.fetch_add(1, Relaxed)));
    domain.enter()?.wrap(Entries::All, counter)?;
    assert_eq!((shop::ask_extra(c, 5)?.unverified(), shop::process_id(c)?.unverified()), (110, 2));
    assert_eq!(calls.load(Relaxed), 2);

    let region = Region::new(8192)?;
    let items: Ptr<u8> = server.share(&region, Grant::ReadOnly)?;
    let room: Ptr<i64> = client.share(&region, Grant::Writable)?;
    let head = shop::build_list(c, room.cast(), 100)?;
    c.write(room.offset(1), 11)?;
    assert_eq!(shop::walk_there(c, head)?.unverified(), 5060);
    assert_eq!(s.read(items.cast::<i64>().offset(3))?.unverified(), 2);
    domain.enter()?.unshare(&region)?;
    let lent = c.lend_region(&region, 0..4096, Grant::ReadOnly, |c, lent: Ptr<i64>| shop::peek(c, lent.offset(1)))?;
    assert_eq!(lent.unverified(), 11);
    assert!(matches!(shop::peek(c, room), Err(Error::Fault(_))));

    client.reset()?;
    let error = shop::misuse(&mut client.enter(), 9).err().unwrap();
    assert_eq!(error.fault().unwrap().base(), server.domain()?.base());
    server.reset()?;
    println!("done");
    Ok(())
}
