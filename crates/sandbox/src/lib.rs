//! A management cluster on one machine, which is also Berth's test lab.
