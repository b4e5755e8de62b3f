//! What name servers have told one job. hickory's own cache takes 35 KB even when empty, which is
//! more than all the rest of an idle job.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{Family, Found};
use crate::policy::HostName;

const ANSWERS: usize = 1024;

#[derive(Default)]
pub struct Cache(HashMap<(HostName, Family), (Found, Instant)>);

impl Cache {
    /// An answer that still holds, with the time that it has left.
    pub fn get(&self, name: &HostName, family: Family, now: Instant) -> Option<Found> {
        let (found, until) = self.0.get(&(name.clone(), family)).filter(|(_, until)| *until > now)?;
        let mut found = found.clone();
        if let Found::Addresses { ttl, .. } = &mut found {
            *ttl = (*until - now).as_secs() as u32;
        }
        Some(found)
    }

    /// While the cache is full, it keeps what it has.
    pub fn put(&mut self, name: &HostName, family: Family, found: &Found, life: Duration, now: Instant) {
        if !life.is_zero() && self.0.len() < ANSWERS {
            self.0.insert((name.clone(), family), (found.clone(), now + life));
        }
    }

    pub fn drop_expired(&mut self, now: Instant) {
        self.0.retain(|_, (_, until)| *until > now);
        self.0.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_counts_down_and_then_makes_room() {
        let (mut cache, start, minute) = (Cache::default(), Instant::now(), Duration::from_secs(60));
        let name = |number: usize| format!("h{number}.example").parse::<HostName>().unwrap();
        let found = |ttl| Found::Addresses { addresses: vec![[192, 0, 2, 1].into()], ttl };
        (0..=ANSWERS).for_each(|number| cache.put(&name(number), Family::V4, &found(60), minute, start));
        assert_eq!(cache.get(&name(0), Family::V4, start + minute / 4), Some(found(45)));
        assert_eq!(cache.get(&name(0), Family::V6, start), None);
        assert_eq!(cache.get(&name(0), Family::V4, start + minute), None);
        assert_eq!(cache.get(&name(ANSWERS), Family::V4, start), None);

        cache.drop_expired(start + minute);
        cache.put(&name(ANSWERS), Family::V4, &found(60), minute, start + minute);
        assert_eq!(cache.get(&name(ANSWERS), Family::V4, start + minute), Some(found(60)));
    }
}
