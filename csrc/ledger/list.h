/* Lists of records. All this needs the ledger's lock. `link` is the offset of the records' link for the list.
 */
#ifndef CUMP_LIST_H
#define CUMP_LIST_H

#include "ledger.h"

void cump_list_append(struct cump_list *list, cump_ref ref, size_t link);
void cump_list_prepend(struct cump_list *list, cump_ref ref, size_t link);
void cump_list_remove(struct cump_list *list, cump_ref ref, size_t link);

#endif
