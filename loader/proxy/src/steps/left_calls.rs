//! Calls that the program has left by `longjmp` or an exception, and that would otherwise wait for ever.
//!
//! Nothing tells the proxy of that. It is sure once the call's object has ended, or a later call on that object has had the
//! very same frame. A call with no object can only be [crowded out](crate::waiting).

use sfi_loader::Error;
use sfi_loader::sync::locked;

use super::{InDomain, Step};
use crate::activation::Activation;
use crate::homes::Home;
use crate::host::Host;

impl Step<'_> {
    /// For a step of the call `later`, which has used `host`.
    pub(super) fn release_left_calls(
        &self,
        home: &'static Home,
        later: &Activation,
        host: &mut Host,
        mut domain: InDomain,
    ) -> Result<(), Error> {
        let is_left = |other: &mut Box<Activation>| {
            let owner = other.call.owner();
            host.ended.contains(&owner) || (other.frame, owner) == (later.frame, later.call.owner()) && owner != 0
        };
        let left: Vec<_> = locked(&home.state).suspended.extract_if(.., is_left).collect();
        let mut outcome = Ok(());
        for mut activation in left {
            let domain = domain.as_mut().map(|(tenant, callee)| (*tenant, &mut **callee));
            outcome = outcome.and(self.release(&mut activation, host, domain));
            self.proxy.leave(home, None, true);
        }
        outcome
    }

    #[cold]
    pub(super) fn release_crowded_out(&self, home: &'static Home, number: u64) {
        let Some(mut activation) = home.take_suspended(number) else { return };
        let tenant = locked(&home.state).tenant.clone();
        let mut host = Host::new(self.proxy.common(), home, tenant.as_deref(), number);
        let mut callee = tenant.as_deref().and_then(|tenant| tenant.enter().ok());
        let outcome = self.release(&mut activation, &mut host, tenant.as_deref().zip(callee.as_deref_mut()));
        drop(callee);
        if let Err(error) = outcome {
            self.give_up(home, activation.name, Some(error));
        }
        self.proxy.leave(home, None, true);
    }
}
