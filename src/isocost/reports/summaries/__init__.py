"""Each result in words and tables, as the terminal prints it and a report lays it out."""

from pkgutil import resolve_name

from isocost.results import Result, Summary

_SUMMARISED_BY = {
    "ModelCount": "inputs:count_summary",
    "MatchedShapes": "inputs:matched_shapes_summary",
    "RunListing": "inputs:run_listing_summary",
    "Fit": "laws:fit_summary",
    "Predictions": "laws:predictions_summary",
    "Rates": "tuning:rates_summary",
    "Tasks": "tuning:tasks_summary",
    "ModelSpeeds": "speeds:model_speeds_summary",
    "TableSpeeds": "speeds:table_speeds_summary",
    "Calibration": "speeds:calibration_summary",
    "ServedModel": "serving:served_model_summary",
    "ServedTable": "serving:served_table_summary",
    "ServingCalibration": "speeds:calibration_summary",
    "GpuList": "speeds:gpu_list_summary",
    "Plan": "plans:summarise_textbook",
    "PricedPlan": "plans:summarise_priced",
    "GroupPlans": "groups:group_plans_summary",
    "NextRuns": "plans:next_runs_summary",
    "Comparison": "comparisons:comparison_summary",
    "Tracking": "tracking:tracking_summary",
    "PreparedCorpus": "training:corpus_summary",
    "TrainedRun": "training:trained_run_summary",
    "Benchmark": "training:benchmark_summary",
    "StudyResult": "studies:study_summary",
}


def summarise(result: Result) -> Summary:
    """Only the module that words this kind of result is imported."""
    return resolve_name(f"{__name__}.{_SUMMARISED_BY[type(result).__name__]}")(result)
