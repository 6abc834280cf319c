from docs.operator_table import PAGE, page


def test_the_table_is_current():
    assert PAGE.read_text("utf-8") == page(), "run `python -m docs.operator_table`"
