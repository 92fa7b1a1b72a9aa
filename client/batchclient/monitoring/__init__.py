"""What a loader observes about its batches: statistics, log messages and the limit on bad records."""
