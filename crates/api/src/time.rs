//! Times of the day and of the week in a spec.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

checked_string! {
    /// A time of day, such as 22:30.
    TimeOfDay, 5,
    "self.matches('^([01][0-9]|2[0-3]):[0-5][0-9]$')" => "must be a time of day from 00:00 to 23:59"
}

checked_string! {
    /// A time zone, such as Europe/Berlin.
    ZoneName, 64,
    "self.matches('^[A-Za-z][-+_/A-Za-z0-9]*$')" => "must be the name of a time zone, such as Europe/Berlin or UTC"
}

checked_string! {
    /// A schedule in cron's form.
    Cron, 128,
    "self.matches('^(@[a-z]+|[-*,/#?0-9A-Za-z]+( +[-*,/#?0-9A-Za-z]+){4})$')"
        => "must have the five fields of cron, such as 0 3 * * *"
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which it opens. Unset, it is every day.
    #[serde(default)]
    #[schemars(length(max = 7))]
    pub days: Vec<Day>,
    /// When it opens.
    pub start: TimeOfDay,
    /// When it closes. Unless this is after start, that is on the next day.
    pub end: TimeOfDay,
    /// The time zone, if not UTC.
    pub time_zone: Option<ZoneName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Day {
    Monday,
    Tuesday,
    Wednesday,
    Thursday,
    Friday,
    Saturday,
    Sunday,
}
