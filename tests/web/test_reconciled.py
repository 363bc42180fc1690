from fanfold.reconcile import Side, reconcile


def test_a_reconciliation_is_summed_up_paged_and_exported(small_app, open_dashboard):
    with small_app.engine().begin() as connection:
        for name, last in (("ours", "same"), ("theirs", "=<b>1")):
            connection.exec_driver_sql(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, memo TEXT)")
            connection.exec_driver_sql(f"INSERT INTO {name} VALUES (0, ?)", (last,))
        connection.exec_driver_sql(
            "INSERT INTO ours VALUES (?, NULL)", [(n,) for n in range(1, 60)]
        )
    reconcile(small_app, "books", left=Side("ours"), right=Side("theirs"), key="id")
    here = f"/runs/{small_app.run('books').id}"
    client = open_dashboard(small_app)
    assert client.get(f"/api{here}/reconciliation").json()["differences"] == 60
    assert "See 60 differences" in client.get(here).text
    assert "Next page" in client.get(f"{here}/differences").text
    assert "=&lt;b&gt;1" in client.get(f"{here}/differences?kind=different").text
    first = client.get(f"/api{here}/differences").json()
    rest = client.get(f"/api{here}/differences", params={"after": first["next_after"]}).json()
    assert len(first["items"] + rest["items"]) == 60
    exported = client.get(f"/api{here}/differences.csv").text
    assert len(exported.splitlines()) == 61 and "'=<b>1" in exported
    assert exported.startswith("\ufeffkind,") and exported.count("\ufeff") == 1


def test_the_page_searches_pages_back_shows_what_differs_and_takes_notes(small_app, open_dashboard):
    long = "x" * 400
    with small_app.engine().begin() as connection:
        for name, memos in (("ours", ("a b", f"{long}1")), ("theirs", ("a  b", f"{long}2"))):
            connection.exec_driver_sql(
                f"CREATE TABLE {name} (id INTEGER, memo TEXT, amount DECIMAL(9, 2), payee TEXT)"
            )
            connection.exec_driver_sql(
                f"INSERT INTO {name} VALUES (?, ?, 75.9, 'Acme')", list(enumerate(memos))
            )
        rows = [(n,) for n in range(2, 120)]
        connection.exec_driver_sql("INSERT INTO ours VALUES (?, '', 1, 'Other')", rows)
    sides = {"left": Side("ours"), "right": Side("theirs")}
    reconcile(small_app, "books", **sides, key="id", context="payee", tolerance="0.05")
    here = f"/runs/{small_app.run('books').id}/differences"
    client = open_dashboard(small_app)
    shown = client.get(here, params={"search": "acme"}).text
    for part in ("amount 0.05", "75.90", "\N{OPEN BOX}</mark>b", ">2</mark>", "csv?search=acme"):
        assert part in shown
    assert "Other" not in shown
    assert "is-different" in client.get("/runs").text
    assert "is-different" in client.get("/jobs").text

    second = client.get(f"/api{here}", params={"after": 50}).json()
    assert [each["key"]["id"] for each in second["items"]] == list(map(str, range(50, 100)))
    assert "?before=51" in client.get(here, params={"after": 50}).text
    back = client.get(here, params={"before": 51}).text
    assert ('"difference-1"' in back, "Previous page" in back) == (True, False)

    marked = client.post(f"{here}/1?search=acme", data={"note": "<i>Known"})
    assert "&lt;i&gt;Known" in client.get(marked.headers.get("location", marked.url)).text
    assert client.post(f"/api{here}/2/explain", json={"note": " "}).status_code == 400
    assert client.post(f"/api{here}/2/explain", json={"note": "Too"}).json()["state"] == "explained"
    assert client.post(f"/api{here}/2/reopen").json()["state"] == "open"
    exported = client.get(f"/api{here}.csv", params={"state": "explained"}).text.splitlines()
    assert exported[1:] == [
        "different,0,a b,a  b,75.90,75.90,Acme,Acme,1,1,memo,explained,0,<i>Known"
    ]
