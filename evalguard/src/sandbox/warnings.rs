//! Sends the supervisor's warnings to the caller's console, which may be another process.

use std::fmt::Debug;

use tokio::sync::mpsc::{UnboundedSender, WeakUnboundedSender};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::request::Event;

struct Warnings(WeakUnboundedSender<Event>);

pub fn send_to(events: &UnboundedSender<Event>) {
    let ours = Targets::new().with_target("evalguard", LevelFilter::WARN);
    let subscriber = tracing_subscriber::registry().with(Warnings(events.downgrade())).with(ours);
    // A process runs one job, so there is no earlier subscriber.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

impl<S: tracing::Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, text: &dyn Debug| {
            if let Some(events) = self.0.upgrade().filter(|_| field.name() == "message") {
                let _ = events.send(Event::Say(format!("evalguard: warning: {text:?}\n")));
            }
        });
    }
}
