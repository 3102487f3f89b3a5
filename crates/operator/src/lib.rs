//! Berth's controllers: observe, plan, apply, report.
