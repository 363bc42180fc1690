import codecs

import sqlalchemy as sa

from fanfold.reconcile import Side, reconcile


def test_an_export_tells_a_spreadsheet_its_encoding(user):
    with user.app.engine().begin() as connection:
        for name, payee in (("ours", "Müller"), ("theirs", "Søren 王")):
            connection.execute(sa.text(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, payee TEXT)"))
            connection.execute(sa.text(f"INSERT INTO {name} VALUES (1, :payee)"), {"payee": payee})
    reconcile(user.app, "books", left=Side("ours"), right=Side("theirs"), key="id")
    user.visit(f"/runs/{user.app.run('books').id}/differences")
    with user.page.expect_download() as download:
        user.press(user.page.locator("a[href*='differences.csv']"))
    content = download.value.path().read_bytes()
    # Without the byte order mark, Excel reads the file in the machine's own code page.
    assert content.startswith(codecs.BOM_UTF8) and content.count(codecs.BOM_UTF8) == 1
    assert "Müller,Søren 王" in content.decode()
