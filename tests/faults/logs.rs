//! Collects distlock's log events. The subscriber is global, because some events come from the
//! library's own threads.

use std::fmt::{Debug, Write};
use std::sync::{Mutex, Once};

use distlock_test_support::eventually;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

static EVENTS: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

struct Collector;

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().target().starts_with("distlock") {
            let mut text = String::new();
            event.record(&mut |field: &Field, value: &dyn Debug| {
                write!(text, "{field}={value:?} ").unwrap();
            });
            let level = *event.metadata().level();
            EVENTS.lock().unwrap().push((level, text));
        }
    }
}

/// All tests share one log, so each looks for a text that no other uses.
pub struct Logs(());

impl Logs {
    pub fn collect() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let subscriber = tracing_subscriber::registry().with(Collector);
            tracing::subscriber::set_global_default(subscriber).unwrap();
        });
        Self(())
    }

    /// The levels of the events that contain `text`.
    pub fn levels_of(&self, text: &str) -> Vec<Level> {
        let events = EVENTS.lock().unwrap();
        let matching = events.iter().filter(|(_, event)| event.contains(text));
        matching.map(|&(level, _)| level).collect()
    }

    pub async fn wait_for_warning(&self, text: &str) {
        eventually(&format!("a warning names {text:?}"), async || {
            self.levels_of(text).contains(&Level::WARN)
        })
        .await;
    }
}
